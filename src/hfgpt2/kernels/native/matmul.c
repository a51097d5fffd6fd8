// A blocked fp32 matrix product, in the manner of Goto and van de Geijn. Threads share out whole
// tiles, so the result does not depend on how many there are.
#include <xmmintrin.h>

#include "tile.h"

// A panel of the right operand stays in the first-level cache, a task's panels of the left one in
// the second, and the packed blocks in the third.
enum { DEPTH = 256, TASK_ROWS = 192, TASK_COLUMNS = 384, BLOCK = 3072, PACK_GROUP = 192 };

long matmul_scratch_floats(void) { return 2 * BLOCK * DEPTH; }

// Four values from each of four runs, `run_step` apart, become four rows of a panel.
INLINE void transpose_four(float *out, const int panel, const float *runs, long run_step) {
    __m128 x[4];
    UNROLLED for (int i = 0; i < 4; i++) x[i] = _mm_loadu_ps(runs + i * run_step);
    _MM_TRANSPOSE4_PS(x[0], x[1], x[2], x[3]);
    UNROLLED for (int i = 0; i < 4; i++) _mm_storeu_ps(out + i * panel, x[i]);
}

// Copy source[depth, width] into panels of [depth, panel], padding the last with zeros.
INLINE void pack(float *restrict out, Matrix source, long depth, long width, const int panel) {
    long whole = width / panel * panel, done = 0;  // the whole panels' first `done` rows are packed
    if (source.column_step == 1) {
        for (; done < depth; done++) {
            for (long j = 0; j < whole; j += panel) {
                __builtin_prefetch(element(source, done + 4, j));
                memcpy(out + j * depth + done * panel, element(source, done, j), 4 * panel);
            }
        }
    } else if (source.row_step == 1) {
        done = depth / 4 * 4;
        for (long j = 0; j < whole; j += panel) {
            for (long k = 0; k < done; k += 4) {
                UNROLLED for (int group = 0; group < panel; group += 4) {
                    long i = smaller(group, panel - 4);
                    __builtin_prefetch(element(source, k, j + panel + i + k / 4 % 4));
                    transpose_four(out + j * depth + k * panel + i, panel,
                                   element(source, k, j + i), source.column_step);
                }
            }
        }
    }
    for (long j = 0; j < width; j += panel) {
        for (long k = j < whole ? done : 0; k < depth; k++) {
            for (long i = 0; i < panel; i++) {
                out[j * depth + k * panel + i] = j + i < width ? *element(source, k, j + i) : 0;
            }
        }
    }
}

static void packed_tile(long depth, float *left, float *right, float *out, long out_step, int add) {
    tile(TILE_ROWS, 4, depth, transposed(dense(left, TILE_ROWS)), dense(right, TILE_COLUMNS),
         dense(out, out_step), add);
}

static void multiply_panels(long rows, long columns, long depth, float *left, float *right,
                            Matrix out, int add) {
    for (long j = 0; j < columns; j += TILE_COLUMNS) {
        for (long i = 0; i < rows; i += TILE_ROWS) {
            float edge[TILE_ROWS][TILE_COLUMNS];
            long height = smaller(TILE_ROWS, rows - i), width = smaller(TILE_COLUMNS, columns - j);
            float *left_panel = left + i * depth, *right_panel = right + j * depth;
            if (height == TILE_ROWS && width == TILE_COLUMNS) {
                packed_tile(depth, left_panel, right_panel, element(out, i, j), out.row_step, add);
                continue;
            }
            packed_tile(depth, left_panel, right_panel, edge[0], TILE_COLUMNS, 0);
            for (long r = 0; r < height; r++) {
                float *row = element(out, i + r, j);
                for (long c = 0; c < width; c++) row[c] = add ? row[c] + edge[r][c] : edge[r][c];
            }
        }
    }
}

// Every thread of the team calls this.
static void multiply_block(long rows, long columns, long depth, Matrix left, Matrix right,
                           Matrix out, int add, float *scratch) {
    float *packed_left = scratch, *packed_right = scratch + BLOCK * DEPTH;
#pragma omp for schedule(dynamic) nowait
    for (long i = 0; i < rows; i += PACK_GROUP) {
        pack(packed_left + i * depth, transposed(from(left, i, 0)), depth,
             smaller(PACK_GROUP, rows - i), TILE_ROWS);
    }
#pragma omp for schedule(dynamic)
    for (long j = 0; j < columns; j += PACK_GROUP) {
        pack(packed_right + j * depth, from(right, 0, j), depth, smaller(PACK_GROUP, columns - j),
             TILE_COLUMNS);
    }
#pragma omp for schedule(dynamic) collapse(2)
    for (long i = 0; i < rows; i += TASK_ROWS) {
        for (long j = 0; j < columns; j += TASK_COLUMNS) {
            multiply_panels(smaller(TASK_ROWS, rows - i), smaller(TASK_COLUMNS, columns - j), depth,
                            packed_left + i * depth, packed_right + j * depth, from(out, i, j), add);
        }
    }
}

// out[rows, columns] = (add ? out : 0) + left[rows, depth] @ right[depth, columns], for depth > 0.
void matmul(long rows, long columns, long depth, Matrix left, Matrix right, Matrix out, long add,
            float *scratch, long threads) {
#pragma omp parallel num_threads(threads)
    for (long i = 0; i < rows; i += BLOCK) {
        for (long j = 0; j < columns; j += BLOCK) {
            for (long k = 0; k < depth; k += DEPTH) {
                multiply_block(smaller(BLOCK, rows - i), smaller(BLOCK, columns - j),
                               smaller(DEPTH, depth - k), from(left, i, k), from(right, k, j),
                               from(out, i, j), add || k, scratch);
            }
        }
    }
}
