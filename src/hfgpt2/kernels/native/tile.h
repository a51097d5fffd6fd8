// The register tile that both the matrix product and attention are made of.
//
// Its operands are 32-bit words. A word is one fp32 number or, if `paired`, two bf16 numbers that
// follow each other in the sum. AVX-512 BF16 multiplies both at once, and adds in fp32.
#include <xmmintrin.h>

#include "views.h"

// Older compilers come with an assembler that lacks the instructions.
#if defined(AVX512_BF16) && __GNUC__ >= 10
#define CAN_PAIR 1
#else
#define CAN_PAIR 0
#endif

// A tile's sums fill 12 of AVX2's 16 registers, or 24 of AVX-512's 32.
enum { TILE_ROWS = 6, TILE_VECTORS = LANES / 4, TILE_COLUMNS = TILE_VECTORS * LANES };

// Word (row, column) is at[row * row_step + column * column_step].
typedef struct {
    float *at;
    long row_step, column_step;
} Matrix;

static const Matrix NOTHING = {0};

INLINE Matrix dense(float *at, long row_step) { return (Matrix){at, row_step, 1}; }
INLINE Matrix transposed(Matrix m) { return (Matrix){m.at, m.column_step, m.row_step}; }
INLINE float *element(Matrix m, long row, long column) {
    return m.at + row * m.row_step + column * m.column_step;
}
INLINE Matrix from(Matrix m, long row, long column) {
    return (Matrix){element(m, row, column), m.row_step, m.column_step};
}
INLINE Matrix from_if_any(Matrix m, long row, long column) {
    return m.at ? from(m, row, column) : m;
}
INLINE long words(long numbers, int paired) { return paired ? (numbers + 1) / 2 : numbers; }

// Four words from each of four rows become four columns.
INLINE void transpose_four(const float *source, long source_step, float *out, long out_step) {
    __m128 x[4];
    UNROLLED for (int i = 0; i < 4; i++) x[i] = _mm_loadu_ps(source + i * source_step);
    _MM_TRANSPOSE4_PS(x[0], x[1], x[2], x[3]);
    UNROLLED for (int i = 0; i < 4; i++) _mm_storeu_ps(out + i * out_step, x[i]);
}

// out[rows, columns] = factor * source, where source's rows are padded to whole vectors.
INLINE void store_rows(long rows, long columns, Matrix source, float factor, View out) {
    for (long i = 0; i < rows; i++) {
        for (long j = 0; j < columns; j += LANES) {
            store(part(out, i, 0), j, columns, factor * *(Floats *)element(source, i, j));
        }
    }
}

// sums += column k of left times row k of right. In gcc's own order the sums spill from registers.
INLINE void add_outer(const int rows, const int paired, long k, Matrix left, Matrix right,
                      Floats sums[TILE_ROWS][TILE_VECTORS]) {
    Floats row[TILE_VECTORS];
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) row[j] = ((Floats *)element(right, k, 0))[j];
    UNROLLED for (int i = 0; i < rows; i++) {
        Floats factor;
        asm volatile("vbroadcastss %1, %0" : "=v"(factor) : "m"(*element(left, i, k)));
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            Floats sum = sums[i][j];
            if (CAN_PAIR && paired) {
                asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(factor), "v"(row[j]));
            } else {
                asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(factor), "v"(row[j]));
            }
            sums[i][j] = sum;
        }
    }
}

// out[rows, TILE_COLUMNS] = base + left[rows, depth] @ right[depth, TILE_COLUMNS], where base may
// be NOTHING. The first three arguments must be constants, and only `left` may have gaps in a row.
// Meanwhile the start of each of the first depth / unroll rows of `ahead` is fetched, if it has any.
INLINE void tile(const int rows, const int unroll, const int paired, long depth, Matrix left,
                 Matrix right, Matrix base, Matrix out, Matrix ahead) {
    Floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = (Floats){0};
            __builtin_prefetch(element(out, i, 0) + j * LANES);
        }
    }
    long k = 0;
    for (; k + unroll <= depth; k += unroll, ahead = from(ahead, 1, 0)) {
        if (ahead.row_step) __builtin_prefetch(ahead.at, 0, 2);
        UNROLLED for (int n = 0; n < unroll; n++) add_outer(rows, paired, k + n, left, right, sums);
    }
    for (; k < depth; k++) add_outer(rows, paired, k, left, right, sums);
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            if (base.at) sums[i][j] += ((Floats *)element(base, i, 0))[j];
            ((Floats *)element(out, i, 0))[j] = sums[i][j];
        }
    }
}
