// A linear layer for a few tokens, whose time is that of reading the weights once.
//
// Each sum runs in one order whatever the other tokens and the threads are, so a batch gives the
// bits that each of its rows gives alone.
#pragma once
#include <immintrin.h>

#include "../vectors.h"

enum { PANEL = 2 * LANES, MOST_ROWS = LANES == 16 ? 8 : 6, LINE = 64, AHEAD_BYTES = 2048 };
enum { FP32, BF16, INT8, INT10 };
// Whole numbers have a unit for each output and GROUP inputs: 128 * 511 * 32767 just fits 32 bits.
enum { GROUP = 128, RUN = 4 };
enum { STORE, ADD, GELU };

// Weights lie in panels of PANEL columns, in the order of reading: see packing.py and rounding.h.
typedef struct {
    const char *weights;
    const float *bias;
    long format, depth, columns;
} Linear;

// Each buffer has a row for each token, `step` floats apart and padded with zeros.
typedef struct {
    float *hidden, *normed, *attended, *wide, *rounded, *scales;
    long step;
} Work;

typedef int16_t Shorts __attribute__((vector_size(2 * LANES), aligned(4), may_alias));
typedef uint16_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t SignedWords __attribute__((vector_size(4 * LANES)));
typedef int32_t Pair __attribute__((may_alias));

#if LANES == 16
INLINE Mask pair_sums(Mask a, Mask b) { return (Mask)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
INLINE Mask pair_sums(Mask a, Mask b) { return (Mask)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

INLINE Mask add_pairs(Mask sums, Mask a, Mask b) {
#if LANES == 16 && defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    sums += pair_sums(a, b);
    __asm__("" : "+v"(sums));  // or gcc regroups an unrolled loop's sums, and runs out of registers
#endif
    return sums;
}

INLINE long vectors(long floats) { return (floats + LANES - 1) / LANES; }
INLINE Floats all(float value) { return value - (Floats){0}; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

INLINE float total(Floats x) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) x[i] += x[i + half];
    }
    return x[0];
}

INLINE float largest(Floats x) {
    float top = x[0];
    UNROLLED for (int i = 1; i < LANES; i++) top = x[i] > top ? x[i] : top;
    return top;
}

// The tanh form, as x times a sigmoid.
INLINE Floats gelu(Floats x) {
    Floats exponent = x * (x * x * .044715f + 1) * (float)(-2 * M_LOG2E * 0.7978845608028654);
    return x / (1 + power_of_two(choose(exponent > 80, all(80), exponent)));
}

// GPT-2's activations have outliers that 8 bits would ruin, so they get 16. Returns their unit,
// which is NaN if one of them is not finite.
static float round_row(const float *row, long depth, float *out) {
    const Floats *x = (const Floats *)row;
    Floats top = {0}, damage = {0};
    for (long i = 0; i < vectors(depth); i++) {
        top = larger(top, larger(x[i], -x[i])), damage += x[i] * 0;
    }
    float unit = largest(top) / 32767 + 1e-30f + total(damage), factor = 1 / unit;
    for (long i = 0; i < vectors(depth); i++) {
        // Adding this leaves the nearest integer in the low bits.
        ((Shorts *)out)[i] = __builtin_convertvector((Mask)(x[i] * factor + 0x1.8p23f), Shorts);
    }
    return unit;
}

INLINE long step_bytes(long format) { return format == FP32 ? 4 * PANEL : 2 * PANEL; }

// For floats, a step is the weights of one input. For whole numbers it is those of a pair, and a
// word holds an output from each half of the panel. Two INT10 leave four bits over, which come in
// a step before each RUN pairs. A group ends with its units, as a step of BF16.
long panel_bytes(long format, long depth) {
    long group_steps = GROUP / 2 + (format == INT10 ? GROUP / 2 / RUN : 0) + 1;
    long steps = format < INT8 ? depth : round_up(depth, GROUP) / GROUP * group_steps;
    return steps * step_bytes(format);
}

// Where a pass is in its panel, and what it fetches meanwhile.
typedef struct {
    const char *weights, *ahead;
    long ahead_step;
} Stream;

INLINE const char *next_step(const int format, const int rows, Stream *stream) {
    const char *step = stream->weights;
    if (rows > 1) {  // For one row, the processor's own prefetching does better alone.
        __builtin_prefetch(stream->ahead);
        if (step_bytes(format) > LINE) __builtin_prefetch(stream->ahead + LINE);
    }
    stream->weights += step_bytes(format), stream->ahead += stream->ahead_step;
    return step;
}

INLINE Floats panel_half(const int format, const char *step, const int half) {
    const Floats *stored = (const Floats *)step;
    if (format == FP32) return stored[half];
    return (Floats)(half ? (Bits)stored[0] & 0xffff0000 : (Bits)stored[0] << 16);
}

// One panel of FP32 or BF16 times `rows` rows.
INLINE void sum_floats(const int format, const int rows, long depth, Stream stream, const float *x,
                       long row_step, Floats out[][2]) {
    Floats sums[MOST_ROWS][2];
    UNROLLED for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (Floats){0};
    for (long k = 0; k < depth; k++) {
        const char *step = next_step(format, rows, &stream);
        Floats w[2] = {panel_half(format, step, 0), panel_half(format, step, 1)};
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < 2; j++) sums[i][j] += x[i * row_step + k] * w[j];
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) out[i][0] = sums[i][0], out[i][1] = sums[i][1];
}

// The same for whole numbers. The registers go to a group's exact sums, and `out` collects those.
INLINE void sum_groups(const int format, const int rows, long depth, Stream stream, const Pair *x,
                       long row_step, Floats out[][2]) {
    const int spare = format == INT10 ? 6 : 8;
    UNROLLED for (int i = 0; i < rows; i++) out[i][0] = out[i][1] = (Floats){0};
    for (long first = 0; first < depth; first += GROUP) {
        Mask counts[MOST_ROWS][2];
        UNROLLED for (int i = 0; i < rows; i++) counts[i][0] = counts[i][1] = (Mask){0};
        for (long run = 0; run < GROUP / 2 / RUN; run++) {
            Words low_bits = {0};
            if (format == INT10) low_bits = *(const Words *)next_step(format, rows, &stream);
            UNROLLED for (int k = 0; k < RUN; k++, x++, low_bits >>= 4) {
                Words both = *(const Words *)next_step(format, rows, &stream);
                Words second = (Words)((SignedWords)(both << (16 - spare)) >> spare);
                Mask w[2] = {(Mask)((SignedWords)both >> spare), (Mask)(second | (low_bits & 15))};
                UNROLLED for (int i = 0; i < rows; i++) {
                    Mask pair = (Mask){0} + x[i * row_step];
                    UNROLLED for (int j = 0; j < 2; j++) {
                        counts[i][j] = add_pairs(counts[i][j], pair, w[j]);
                    }
                }
            }
        }
        const char *step = next_step(format, rows, &stream);
        UNROLLED for (int j = 0; j < 2; j++) {
            Floats units = panel_half(BF16, step, j);
            UNROLLED for (int i = 0; i < rows; i++) {
                out[i][j] += __builtin_convertvector(counts[i][j], Floats) * units;
            }
        }
    }
}

// The sums stay in registers only if the format and the number of rows are constants.
static __attribute__((noinline))
void sum_panel(long format, long rows, long depth, const Stream *stream, const float *x,
               long row_step, Floats out[][2]) {
#define CASE(f, r) \
    if (r <= MOST_ROWS && format == f && rows == r) \
        return f >= INT8 ? sum_groups(f, r, depth, *stream, (const Pair *)x, row_step, out) \
                         : sum_floats(f, r, depth, *stream, x, row_step, out);
#define CASES(f) \
    CASE(f, 1) CASE(f, 2) CASE(f, 3) CASE(f, 4) CASE(f, 5) CASE(f, 6) CASE(f, 7) CASE(f, 8)
    CASES(FP32) CASES(BF16) CASES(INT8) CASES(INT10)
}

// Every thread of the team calls this. Rows of `out` must have room for whole panels.
static void linear(const Linear *layer, long tokens, const float *x, float *out, long out_step,
                   int ending, const Work *work) {
    long format = layer->format, bytes = panel_bytes(format, layer->depth), step = work->step;
    if (format >= INT8) {
#pragma omp for schedule(static)
        for (long t = 0; t < tokens; t++) {
            work->scales[t] = round_row(x + t * step, layer->depth, work->rounded + t * step);
        }
        x = work->rounded;
    }
    long passes = (tokens + MOST_ROWS - 1) / MOST_ROWS;
    long ahead_step = step_bytes(format) / passes;
#pragma omp for schedule(static)
    for (long column = 0; column < layer->columns; column += PANEL) {
        const char *weights = layer->weights + column / PANEL * bytes;
        // Several passes find this panel in the cache, and share the fetching of the next.
        const char *ahead = weights + (passes == 1 ? AHEAD_BYTES : bytes);
        for (long pass = 0; pass < passes; pass++, ahead += bytes / passes) {
            long first = tokens * pass / passes, end = tokens * (pass + 1) / passes;
            Floats sums[MOST_ROWS][2];
            Stream stream = {weights, ahead, ahead_step};
            sum_panel(format, end - first, layer->depth, &stream, x + first * step, step, sums);
            for (long t = first; t < end; t++) {
                Floats *row = (Floats *)(out + t * out_step + column);
                for (int j = 0; j < 2; j++) {
                    Floats y = sums[t - first][j];
                    long at = column + j * LANES;
                    if (format >= INT8) y *= work->scales[t];
                    if (layer->bias) y += *(Floats *)(layer->bias + at);
                    row[j] = ending == ADD ? row[j] + y : ending == GELU ? gelu(y) : y;
                }
            }
        }
    }
}
