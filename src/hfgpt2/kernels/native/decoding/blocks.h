// The transformer blocks, for new tokens of several sequences that each have a cache of their own.
#include "linear.h"

typedef struct {
    const float *gain, *bias;
    double epsilon;
} Norm;

typedef struct {
    Norm attention_norm, mlp_norm;
    Linear query_key_value, projection, up, down;
    long window;
    double scale;
} Block;

typedef struct {
    const Block *blocks;
    Norm final_norm;
    long layers, heads, width;
} Trunk;

// `count` tokens of one sequence, from `position` on. They are the work's rows from `row` on.
typedef struct {
    float *cache;
    long capacity, position, row, count;
} Span;

static void normalize(const Norm *norm, long tokens, long width, const Work *work) {
#pragma omp for schedule(static)
    for (long t = 0; t < tokens; t++) {
        const float *restrict x = work->hidden + t * work->step;
        float *restrict out = work->normed + t * work->step, mean = 0, squares = 0;
#pragma omp simd reduction(+ : mean)
        for (long i = 0; i < width; i++) mean += x[i];
        mean /= width;
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
        float factor = 1 / sqrt(squares / width + norm->epsilon);
#pragma omp simd
        for (long i = 0; i < width; i++) {
            out[i] = (x[i] - mean) * factor * norm->gain[i] + norm->bias[i];
        }
    }
}

// One head's part of a cache. Keys are [capacity / LANES, padded, LANES], so that each lane scores
// one of them; values are [capacity, padded]. The padding of a head holds zeros.
typedef struct {
    float *keys, *values;
    long size, padded;
} Memory;

INLINE long padded_size(long size) { return round_up(size, 4 * LANES); }

long cache_floats(const Trunk *trunk, long capacity) {
    long heads = trunk->layers * trunk->heads;
    return heads * 2 * round_up(capacity, LANES) * padded_size(trunk->width / trunk->heads);
}

static void remember(Memory m, long position, const float *key, const float *value) {
    float *keys = m.keys + position / LANES * LANES * m.padded;
    float *row = m.values + position * m.padded;
    if (position % LANES == 0) memset(keys, 0, LANES * m.padded * sizeof(float));
    for (long i = 0; i < m.size; i++) keys[i * LANES + position % LANES] = key[i];
    memcpy(row, value, m.size * sizeof(float));
    memset(row + m.size, 0, (m.padded - m.size) * sizeof(float));
}

// Attend to the positions from `first` up to `end`. Scores are in base 2.
static void attend(Memory m, long first, long end, const float *query, float scale, float *out) {
    long low = first / LANES, high = vectors(end);
    float scaled[m.padded], mixed[m.padded];
    for (long i = 0; i < m.padded; i++) scaled[i] = i < m.size ? query[i] * scale : 0;

    Floats scores[high], top = all(-INFINITY), sum = {0};
    Mask lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (long b = low; b < high; b++) {
        const Floats *keys = (Floats *)m.keys + b * m.padded;
        Floats sums[4] = {0};
        for (long i = 0; i < m.padded; i += 4) {
            UNROLLED for (int j = 0; j < 4; j++) {
                __builtin_prefetch(keys + m.padded + i + j);
                __builtin_prefetch((Floats *)m.values + b * m.padded + i + j);
                sums[j] += scaled[i + j] * keys[i + j];
            }
        }
        Mask at = lanes + (int)(b * LANES), seen = (at >= (int)first) & (at < (int)end);
        scores[b] = choose(seen, (sums[0] + sums[1]) + (sums[2] + sums[3]), all(-INFINITY));
        top = larger(top, scores[b]);
    }
    top = all(largest(top));
    for (long b = low; b < high; b++) sum += scores[b] = power_of_two(scores[b] - top);

    float factor = 1 / total(sum);
    for (long i = 0; i < m.padded; i += 4 * LANES) {
        Floats sums[4] = {0};
        for (long p = first; p < end; p++) {
            const Floats *values = (Floats *)(m.values + p * m.padded + i);
            UNROLLED for (int j = 0; j < 4; j++) sums[j] += ((float *)scores)[p] * values[j];
        }
        UNROLLED for (int j = 0; j < 4; j++) ((Floats *)(mixed + i))[j] = sums[j] * factor;
    }
    memcpy(out, mixed, m.size * sizeof(float));
}

static void attention(const Trunk *trunk, long layer, const Span *spans, long count,
                      const Work *work) {
    const Block *block = trunk->blocks + layer;
    long width = trunk->width, size = width / trunk->heads, padded = padded_size(size);
#pragma omp for schedule(dynamic) collapse(2)
    for (long r = 0; r < count; r++) {
        for (long head = 0; head < trunk->heads; head++) {
            long half = round_up(spans[r].capacity, LANES) * padded;
            float *keys = spans[r].cache + (layer * trunk->heads + head) * 2 * half;
            Memory memory = {keys, keys + half, size, padded};
            for (long t = 0; t < spans[r].count; t++) {
                long at = (spans[r].row + t) * work->step + head * size;
                long end = spans[r].position + t + 1;
                const float *query = work->wide + at;
                remember(memory, end - 1, query + width, query + 2 * width);
                attend(memory, end - smaller(end, block->window), end, query,
                       block->scale * M_LOG2E, work->attended + at);
            }
        }
    }
}

// From embeddings in work->hidden to the final norm's output in work->normed.
void run_blocks(const Trunk *trunk, const Span *spans, long count, const Work *work, long threads) {
    long tokens = spans[count - 1].row + spans[count - 1].count, step = work->step;
#pragma omp parallel num_threads(threads)
    {
        for (long layer = 0; layer < trunk->layers; layer++) {
            const Block *block = trunk->blocks + layer;
            normalize(&block->attention_norm, tokens, trunk->width, work);
            linear(&block->query_key_value, tokens, work->normed, work->wide, step, STORE, work);
            attention(trunk, layer, spans, count, work);
            linear(&block->projection, tokens, work->attended, work->hidden, step, ADD, work);
            normalize(&block->mlp_norm, tokens, trunk->width, work);
            linear(&block->up, tokens, work->normed, work->wide, step, GELU, work);
            linear(&block->down, tokens, work->wide, work->hidden, step, ADD, work);
        }
        normalize(&trunk->final_norm, tokens, trunk->width, work);
    }
}
