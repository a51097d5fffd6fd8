// A blocked matrix product in fp32 or bf16, in the manner of Goto and van de Geijn. Each sum runs
// in one thread and in one order, so the result does not depend on how many threads there are.
#include <omp.h>

#include "tile.h"

// The threads pack a block of the right operand together, which stays in the third-level cache.
// Then each takes tasks, and waits for no other until the block is used up. DEPTH words of a
// task's rows stay in the second-level cache. Depths count words.
enum {
    DEPTH = LANES == 16 ? 512 : 256,
    TASK_ROWS = LANES == 16 ? 96 : 192,
    TASK_COLUMNS = 768,
    BLOCK_DEPTH = 3072,
    BLOCK_WORDS = BLOCK_DEPTH * 1024,
    FEW_ROWS = 512,  // they use a block so briefly that it pays to keep it in a nearer cache
    PACKED_AT_ONCE = 192,
    LINE = 16,
    THREAD_WORDS = TASK_ROWS * (DEPTH + TASK_COLUMNS),
};

long multiplies_bf16(void) { return CAN_PAIR; }
long matmul_scratch_floats(long threads) { return BLOCK_WORDS + threads * THREAD_WORDS; }
// A deeper product keeps unfinished sums in `out`, which must then be fp32.
long matmul_bf16_output_depth(void) { return 2 * BLOCK_DEPTH; }

// The words of source[depth, width] as they lie in memory, or NOTHING if its pairs lie apart.
INLINE Matrix as_words(View source, long depth) {
    if (!source.is_bf16) return (Matrix){(float *)source.at, source.row_step, source.column_step};
    int adjoin = source.row_step == 1 && source.column_step % 2 == 0 && depth % 2 == 0;
    return adjoin ? (Matrix){(float *)source.at, 1, source.column_step / 2} : NOTHING;
}

// Word (k, j) of source[depth, width], in any layout.
INLINE void copy_word(float *out, View source, long depth, long k, long j) {
    if (!source.is_bf16) {
        memcpy(out, part(source, k, j).at, 4);
        return;
    }
    uint16_t pair[2] = {0};
    memcpy(pair, part(source, 2 * k, j).at, 2);
    if (2 * k + 1 < depth) memcpy(pair + 1, part(source, 2 * k + 1, j).at, 2);
    memcpy(out, pair, 4);
}

// One word for each of `count` columns, from two rows of bf16.
INLINE void interleave(float *out, const int count, const char *first, const char *second) {
    UNROLLED for (int group = 0; group < count; group += 4) {
        long i = smaller(group, count - 4);
        __m128i upper = _mm_loadl_epi64((__m128i *)(first + 2 * i));
        __m128i lower = _mm_loadl_epi64((__m128i *)(second + 2 * i));
        _mm_storeu_si128((__m128i *)(out + i), _mm_unpacklo_epi16(upper, lower));
    }
}

// Copy source[depth, width] into panels of [words, panel], padding the last with zeros.
INLINE void pack(float *restrict out, View source, long depth, long width, const int panel) {
    long count = words(depth, source.is_bf16);
    long whole = width / panel * panel, done = 0;  // the whole panels' first `done` rows are packed
    Matrix plain = as_words(source, depth);
    if (source.column_step == 1) {
        long rows = source.is_bf16 ? 2 : 1;
        for (; done < depth / rows; done++) {
            for (long j = 0; j < whole; j += panel) {
                View run = part(source, rows * done, j);
                float *target = out + j * count + done * panel;
                __builtin_prefetch(part(run, 8, 0).at);
                if (source.is_bf16) {
                    __builtin_prefetch(part(run, 9, 0).at);
                    interleave(target, panel, run.at, part(run, 1, 0).at);
                } else {
                    memcpy(target, run.at, 4 * panel);
                }
            }
        }
    } else if (plain.row_step == 1) {
        done = count / LINE * LINE;
        for (long j = 0; j < whole; j += panel) {
            // A square of whole cache lines at a time, both in reading and in writing.
            for (long first = 0; first < panel; first += LINE) {
                for (long k = 0; k < done; k += LINE) {
                    for (long group = first; group < smaller(first + LINE, panel); group += 4) {
                        long i = smaller(group, panel - 4);
                        UNROLLED for (int n = 0; n < 4; n++) {
                            __builtin_prefetch(element(plain, k + 4 * LINE, j + i + n));
                            transpose_four(element(plain, k + 4 * n, j + i), plain.column_step,
                                           out + j * count + (k + 4 * n) * panel + i, panel);
                        }
                    }
                }
            }
        }
    }
    for (long j = 0; j < width; j += panel) {
        for (long k = j < whole ? done : 0; k < count; k++) {
            float *target = memset(out + j * count + k * panel, 0, 4 * panel);
            for (long i = 0; i < smaller(panel, width - j); i++) {
                copy_word(target + i, source, depth, k, j + i);
            }
        }
    }
}

static void pack_left(float *out, View source, long depth, long rows) {
    pack(out, flipped(source), depth, rows, TILE_ROWS);
}

static void pack_right(float *out, View source, long depth, long columns) {
    pack(out, source, depth, columns, TILE_COLUMNS);
}

// Tiles below each other, `left_step` words of the left operand apart. Each fetches its share of
// the `next` panel of the right operand.
INLINE void tiles(const int paired, long rows, long depth, Matrix left, long left_step, float *panel,
                  float *next, Matrix base, Matrix out) {
    enum { UNROLL = 4, FETCH_STEP = UNROLL * TILE_COLUMNS * TILE_ROWS / TASK_ROWS };
    for (long i = 0; i < rows; i += TILE_ROWS, left.at += left_step) {
        tile(TILE_ROWS, UNROLL, paired, depth, left, dense(panel, TILE_COLUMNS),
             from_if_any(base, i, 0), from(out, i, 0), dense(next, FETCH_STEP));
        next += depth / UNROLL * FETCH_STEP;
    }
}

static void packed_tiles(int paired, long rows, long depth, float *packed, float *panel, float *next,
                         Matrix base, Matrix out) {
    Matrix left = transposed(dense(packed, TILE_ROWS));
    if (CAN_PAIR && paired) {
        tiles(1, rows, depth, left, TILE_ROWS * depth, panel, next, base, out);
    } else {
        tiles(0, rows, depth, left, TILE_ROWS * depth, panel, next, base, out);
    }
}

static void unpacked_tiles(int paired, long rows, long depth, float *at, long step, float *panel,
                           float *next, Matrix base, Matrix out) {
    if (CAN_PAIR && paired) {
        tiles(1, rows, depth, dense(at, step), TILE_ROWS * step, panel, next, base, out);
    } else {
        tiles(0, rows, depth, dense(at, step), TILE_ROWS * step, panel, next, base, out);
    }
}

// out = base + left @ right, at most DEPTH words deep. The panels of `right` are `apart` words deep.
static void multiply_panels(long rows, long columns, long depth, View left, float *right, long apart,
                            Matrix base, Matrix out, float *packed) {
    long paired = left.is_bf16, count = words(depth, paired), whole = rows / TILE_ROWS * TILE_ROWS;
    // A wide tile leaves time enough to read contiguous rows from where they lie.
    Matrix plain = transposed(as_words(flipped(left), depth));
    long unpacked = LANES == 16 && plain.column_step == 1 && columns % TILE_COLUMNS == 0 ? whole : 0;
    pack_left(packed + unpacked * count, part(left, unpacked, 0), depth, rows - unpacked);
    for (long j = 0; j < columns; j += TILE_COLUMNS) {
        long width = smaller(TILE_COLUMNS, columns - j), done = width == TILE_COLUMNS ? whole : 0;
        float *panel = right + j * apart, *next = panel + TILE_COLUMNS * apart;
        Matrix start = from_if_any(base, 0, j), sums = from(out, 0, j);
        if (LANES == 16 && unpacked) {
            unpacked_tiles(paired, done, count, plain.at, plain.row_step, panel, next, start, sums);
        } else {
            packed_tiles(paired, done, count, packed, panel, next, start, sums);
        }
        for (long i = done; i < rows; i += TILE_ROWS) {
            float edge[TILE_ROWS][TILE_COLUMNS];
            packed_tiles(paired, TILE_ROWS, count, packed + i * count, panel, panel, NOTHING,
                         dense(edge[0], TILE_COLUMNS));
            for (long r = i; r < smaller(i + TILE_ROWS, rows); r++) {
                for (long c = 0; c < width; c++) {
                    *element(sums, r, c) = (start.at ? *element(start, r, c) : 0) + edge[r - i][c];
                }
            }
        }
    }
}

static void run_task(long rows, long columns, long depth, View left, float *right, Matrix base,
                     View out, float *scratch) {
    long per_word = left.is_bf16 ? 2 : 1, step = DEPTH * per_word;
    Matrix sums = dense(scratch + TASK_ROWS * DEPTH, TASK_COLUMNS);
    if (!out.is_bf16) sums = as_words(out, rows);
    for (long k = 0; k < depth; k += step) {
        multiply_panels(rows, columns, smaller(step, depth - k), part(left, 0, k),
                        right + k / per_word * TILE_COLUMNS, words(depth, left.is_bf16),
                        k ? sums : base, sums, scratch);
    }
    if (out.is_bf16) store_rows(rows, columns, sums, 1, out);
}

// Every thread of the team calls this.
static void multiply_block(long rows, long columns, long depth, View left, View right, Matrix base,
                           View out, float *scratch) {
    long count = words(depth, left.is_bf16), width = TASK_COLUMNS;
    long down = round_up(rows, TASK_ROWS) / TASK_ROWS, wanted = 8 * omp_get_num_threads();
    while (width > PACKED_AT_ONCE && down * round_up(columns, width) / width < wanted) width /= 2;
    float *own = scratch + BLOCK_WORDS + omp_get_thread_num() * THREAD_WORDS;
#pragma omp for schedule(dynamic)
    for (long j = 0; j < columns; j += PACKED_AT_ONCE) {
        pack_right(scratch + j * count, part(right, 0, j), depth,
                   smaller(PACKED_AT_ONCE, columns - j));
    }
#pragma omp for schedule(dynamic) collapse(2)
    for (long i = 0; i < rows; i += TASK_ROWS) {
        for (long j = 0; j < columns; j += width) {
            run_task(smaller(TASK_ROWS, rows - i), smaller(width, columns - j), depth,
                     part(left, i, 0), scratch + j * count, from_if_any(base, i, j),
                     part(out, i, j), own);
        }
    }
}

// out[rows, columns] = base + left[rows, depth] @ right[depth, columns], for depth > 0. The base is
// fp32, and may be `out` itself or have no address.
void matmul(long rows, long columns, long depth, View left, View right, View base, View out,
            float *scratch, long threads) {
    long deep = smaller(depth, BLOCK_DEPTH * (left.is_bf16 ? 2 : 1));
    long wide = BLOCK_WORDS / words(deep, left.is_bf16) / TASK_COLUMNS * TASK_COLUMNS;
    if (rows <= FEW_ROWS) wide = TASK_COLUMNS;
#pragma omp parallel num_threads(threads)
    for (long j = 0; j < columns; j += wide) {
        for (long k = 0; k < depth; k += deep) {
            multiply_block(rows, smaller(wide, columns - j), smaller(deep, depth - k),
                           part(left, 0, k), part(right, k, j),
                           from_if_any(as_words(k ? out : base, rows), 0, j), part(out, 0, j),
                           scratch);
        }
    }
}
