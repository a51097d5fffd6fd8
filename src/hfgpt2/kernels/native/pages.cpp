// A CPU allocator for PyTorch that hands the pages of freed tensors on to new ones.
//
// glibc either returns large blocks to the kernel, which must fault and zero them again in every
// step, or keeps them in a heap that aligned blocks fragment. Here spare pages are remapped to
// wherever they are wanted, so the process never holds more of them than its tensors once did.
#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace {

constexpr size_t PAGE = 2 << 20;  // a huge page; smaller tensors stay with PyTorch's allocator
// Each moved page can cost one of the 65,530 mappings that Linux allows a process.
constexpr size_t MOST_BYTES_TO_REMAP = 16384 * PAGE;

struct Block {
    char *start;
    size_t bytes;
};

char *map_aligned(size_t bytes) {
    int access = PROT_READ | PROT_WRITE;
    void *mapped = mmap(nullptr, bytes + PAGE, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK(mapped != MAP_FAILED, "can't allocate memory: ", bytes, " bytes");
    size_t skipped = -(uintptr_t)mapped % PAGE;
    char *start = (char *)mapped + skipped;
    if (skipped) munmap(mapped, skipped);
    munmap(start + bytes, PAGE - skipped);
    madvise(start, bytes, MADV_HUGEPAGE);
    return start;
}

void release(void *data);

struct Recycler final : c10::Allocator {
    c10::Allocator *const earlier = c10::GetCPUAllocator();
    std::mutex mutex;
    std::unordered_map<void *, size_t> in_use;
    std::vector<Block> spare;
    size_t held_bytes = 0;

    c10::DataPtr allocate(size_t bytes) override {
        if (bytes < PAGE || (ptrdiff_t)bytes < 0) return small(bytes);
        bytes += -bytes % PAGE;
        std::lock_guard<std::mutex> lock(mutex);
        char *start = take_whole(bytes);
        if (!start) start = assemble(bytes);
        in_use[start] = bytes;
        return {start, start, release, c10::DeviceType::CPU};
    }

    c10::DataPtr small(size_t bytes) {
        void *data = earlier->raw_allocate(bytes);
        return {data, data, release, c10::DeviceType::CPU};
    }

    char *take_whole(size_t bytes) {
        auto fits = [bytes](Block block) { return block.bytes == bytes; };
        auto found = std::find_if(spare.rbegin(), spare.rend(), fits);
        if (found == spare.rend()) return nullptr;
        char *start = found->start;
        spare.erase(std::next(found).base());
        return start;
    }

    char *assemble(size_t bytes) {
        char *start = map_aligned(bytes);
        held_bytes += bytes;
        for (char *page = start; page < start + bytes && !spare.empty(); page += PAGE) {
            Block &source = spare.back();
            if (held_bytes > MOST_BYTES_TO_REMAP) {
                munmap(source.start, PAGE);
            } else {
                void *moved = mremap(source.start, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page);
                TORCH_CHECK(moved != MAP_FAILED, "can't allocate memory: ", bytes, " bytes");
            }
            held_bytes -= PAGE;
            source = {source.start + PAGE, source.bytes - PAGE};
            if (!source.bytes) spare.pop_back();
        }
        return start;
    }

    // oneDNN also frees here what it allocated before this allocator was set.
    void take_back(void *data) {
        if ((uintptr_t)data % PAGE == 0) {
            std::lock_guard<std::mutex> lock(mutex);
            auto block = in_use.extract(data);
            if (block) return spare.push_back({(char *)data, block.mapped()});
        }
        earlier->raw_deallocate(data);
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void *target, const void *source, size_t count) const override {
        default_copy_data(target, source, count);
    }
};

// Never destroyed: tensors are freed until the process is gone.
Recycler *const recycler = new Recycler;

void release(void *data) { recycler->take_back(data); }

}  // namespace

extern "C" void recycle_pages() {
    c10::SetCPUAllocator(recycler);
#ifdef __GLIBC__
    // A temporary just under a page would be returned to the kernel, and faulted in, at each use.
    mallopt(M_MMAP_THRESHOLD, 2 * PAGE);
    mallopt(M_TRIM_THRESHOLD, 16 * PAGE);
#endif
}
