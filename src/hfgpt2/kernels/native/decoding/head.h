// The head, a third of GPT-2's weights, read at a quarter of its size.
//
// Logits are first estimated from 8-bit weights, within a known bound. Only the tokens that the
// bound cannot rule out of the best `keep` are then scored from the real weights. Under
// --quantize int8 a fixed number of the best are, and the others keep their estimates.
#include "linear.h"

// `coarse` is the weights less their mean row. A few of the inputs are far larger than the rest,
// and would magnify its rounding: `fine` takes those in fp32, and last the mean row's product.
typedef struct {
    Linear coarse, fine;
    const long *outliers;
    const float *mean, *weights;
    const float *errors, *norms;  // for each token: of its rounding, and a bound on its row's
    long rescored;                // that fixed number, or 0
} Head;

static float dot(const float *a, const float *b, long count) {
    Floats sums[4] = {0};
    long i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        const Floats *x = (Floats *)(a + i), *y = (Floats *)(b + i);
        UNROLLED for (int j = 0; j < 4; j++) sums[j] += x[j] * y[j];
    }
    float sum = total((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void estimate(const Head *head, long rows, float *logits, long logit_step,
                     const Work *work) {
    long width = head->coarse.depth, outliers = head->fine.depth - 1;
#pragma omp for schedule(static)
    for (long t = 0; t < rows; t++) {
        float *rest = work->attended + t * work->step, *large = work->wide + t * work->step;
        memcpy(rest, work->normed + t * work->step, width * sizeof(float));
        for (long i = 0; i < outliers; i++) {
            large[i] = rest[head->outliers[i]];
            rest[head->outliers[i]] = 0;
        }
        large[outliers] = dot(head->mean, rest, width);
    }
    linear(&head->coarse, rows, work->attended, logits, logit_step, STORE, work);
    linear(&head->fine, rows, work->wide, logits, logit_step, ADD, work);
}

// Put `value` in place of the least of a heap.
static void replace_least(float *heap, long count, float value) {
    long at = 0;
    for (long child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= value) break;
        heap[at] = heap[child];
    }
    heap[at] = value;
}

// Set to -inf the estimates of row `t` that are certainly not among the best `keep`.
static void rule_out(const Head *head, long t, long keep, float *logits, const Work *work) {
    long width = head->coarse.depth, count = head->coarse.columns;
    const float *whole = work->normed + t * work->step, *rest = work->attended + t * work->step;
    // By Cauchy and Schwarz, for the weights' rounding, the inputs' rounding, and that of the sums.
    float moved = .51f * work->scales[t] * sqrtf(width);
    float per_error = 1.001f * (sqrtf(dot(rest, rest, width)) + moved);
    float per_norm = moved + (width + 64) * 0x1p-24f * sqrtf(dot(whole, whole, width));
    float floors[keep];
    for (long i = 0; i < keep; i++) floors[i] = -INFINITY;
    for (long v = 0; v < count; v++) {
        float floor = logits[v] - (head->errors[v] * per_error + head->norms[v] * per_norm);
        if (floor > floors[0]) replace_least(floors, keep, floor);
    }
    for (long v = 0; v < count; v++) {
        float ceiling = logits[v] + (head->errors[v] * per_error + head->norms[v] * per_norm);
        if (ceiling < floors[0]) logits[v] = -INFINITY;
    }
}

// Replace the best estimates of row `t`, which hold most of the probability, by the real logits.
static void rescore_best(const Head *head, long t, float *logits, const Work *work) {
    long width = head->coarse.depth, count = head->coarse.columns;
    const float *whole = work->normed + t * work->step;
    float best[head->rescored];
    for (long i = 0; i < head->rescored; i++) best[i] = -INFINITY;
    for (long v = 0; v < count; v++) {
        if (logits[v] > best[0]) replace_least(best, head->rescored, logits[v]);
    }
    for (long v = 0; v < count; v++) {
        if (logits[v] >= best[0]) logits[v] = dot(head->weights + v * width, whole, width);
    }
}

// Logits for the first rows of work->normed. Unless only the best are rescored, all are exact if
// `keep` is 0, and otherwise all but some that are set to -inf.
void run_head(const Head *head, long rows, long keep, float *logits, long logit_step,
              const Work *work, long threads) {
    long width = head->coarse.depth;
#pragma omp parallel num_threads(threads)
    {
        if (keep || head->rescored) {
            estimate(head, rows, logits, logit_step, work);
#pragma omp for schedule(static)
            for (long t = 0; t < rows; t++) {
                if (head->rescored) rescore_best(head, t, logits + t * logit_step, work);
                else rule_out(head, t, keep, logits + t * logit_step, work);
            }
        }
        if (!head->rescored) {
#pragma omp for schedule(dynamic, 1024)
            for (long v = 0; v < head->coarse.columns; v++) {
                for (long t = 0; t < rows; t++) {
                    float *logit = logits + t * logit_step + v;
                    if (keep && *logit == -INFINITY) continue;
                    *logit = dot(head->weights + v * width, work->normed + t * work->step, width);
                }
            }
        }
    }
}
