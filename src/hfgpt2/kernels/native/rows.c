// GELU and the softmax's cross-entropy, each in one visit to memory. Both compute in fp32.
#include <omp.h>

#include "views.h"

// gelu(x) = x * sigmoid(LINEAR * x + CUBIC * x**3)
static const float LINEAR = M_2_SQRTPI * M_SQRT2, CUBIC = 0.044715 * M_2_SQRTPI * M_SQRT2;
enum { PIECE = 1 << 16 };

// The sigmoid of x, and its slope in *slope.
INLINE Floats sigmoid(Floats x, Floats *slope) {
    Floats tail = power_of_two(choose(x < 0, x, -x) * (float)M_LOG2E), share = 1 / (1 + tail);
    *slope = tail * share * share;
    return choose(x < 0, tail * share, share);
}

static void gelu_piece(long count, View values, View incoming, View out) {
    for (long i = 0; i < count; i += LANES) {
        Floats x = load(values, i, count), slope;
        Floats gate = sigmoid((LINEAR + CUBIC * x * x) * x, &slope), result = x * gate;
        if (incoming.at) {
            result = (gate + slope * x * (LINEAR + 3 * CUBIC * x * x)) * load(incoming, i, count);
        }
        store(out, i, count, result);
    }
}

// out = gelu(values) or, given the `incoming` gradient, that of the values. Each is one row.
void gelu(long count, View values, View incoming, View out, long threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > PIECE)
    for (long i = 0; i < count; i += PIECE) {
        gelu_piece(smaller(PIECE, count - i), part(values, 0, i),
                   incoming.at ? part(incoming, 0, i) : incoming, part(out, 0, i));
    }
}

static float row_cross_entropy(View row, long columns, long vocabulary, long target, float *scratch) {
    long padded = round_up(columns, LANES);
    Floats *vectors = (Floats *)scratch, tops = (Floats){0} - INFINITY, totals = {0};
    for (long j = 0; j < columns; j += LANES) vectors[j / LANES] = load(row, j, columns);
    for (long j = vocabulary; j < padded; j++) scratch[j] = -INFINITY;
    for (long j = 0; j < padded / LANES; j++) tops = choose(vectors[j] > tops, vectors[j], tops);
    float top = -INFINITY, own = scratch[target];
    for (int i = 0; i < LANES; i++) top = fmaxf(top, tops[i]);
    // Summed in runs, or a large vocabulary's small shares would be rounded away.
    for (long start = 0; start < padded / LANES; start += 64) {
        Floats run = {0};
        for (long j = start; j < smaller(start + 64, padded / LANES); j++) {
            run += vectors[j] = power_of_two((vectors[j] - top) * (float)M_LOG2E);
        }
        totals += run;
    }
    float total = lane_sum(totals), share = 1 / total;
    scratch[target] -= total;
    for (long j = 0; j < columns; j += LANES) store(row, j, columns, vectors[j / LANES] * share);
    return top - own + logf(total);
}

long cross_entropy_scratch_floats(long columns) { return round_up(columns, LANES); }

// Each row's loss, and its gradient in place of its logits. Columns past the vocabulary get 0.
// `scratch` holds cross_entropy_scratch_floats for each thread.
void cross_entropy(long rows, long columns, long vocabulary, View logits, const long *targets,
                   float *losses, float *scratch, long threads) {
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads)
    for (long i = 0; i < rows; i++) {
        float *own = scratch + omp_get_thread_num() * cross_entropy_scratch_floats(columns);
        losses[i] = row_cross_entropy(part(logits, i, 0), columns, vocabulary, targets[i], own);
    }
}
