// The library's one unit, so that the blocks and the head share one copy of the linear layer.
#include <sys/mman.h>

#include "blocks.h"
#include "head.h"
#include "rounding.h"

long panel_columns(void) { return PANEL; }

// Streaming through small pages would miss the TLB every 4 KiB.
void prefer_huge_pages(char *start, long bytes) {
    long skipped = -(uintptr_t)start % (2 << 20);
    if (bytes > skipped) madvise(start + skipped, bytes - skipped, MADV_HUGEPAGE);
}
