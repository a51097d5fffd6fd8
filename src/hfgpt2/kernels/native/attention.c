// Causal attention with dropout, forward and backward, one head of one document to a thread.
//
// Scores are laid out [keys, QUERIES], so each vector lane follows one query and the softmax needs
// no sums across lanes. They are in base 2, and never leave the cache.
#include <math.h>
#include <omp.h>

#include "tile.h"

enum { QUERIES = 64, QUERY_VECTORS = QUERIES / LANES, KEYS = 96 };

// Matrices are [tokens, heads * head_size], but log_totals is [tokens, heads]. Each `group` of
// neighbouring heads shares one head of key and value, and has a gradient for it of its own.
typedef struct {
    Matrix query, key, value, output, log_totals, d_output, d_query, d_key, d_value;
    long *borders, documents, longest, heads, group, head_size, window, seed;
    double scale, dropout;
} Problem;

// One xoshiro128+ generator to a lane, seeded by splitmix64 for each tile of queries.
typedef struct {
    Bits state[4];
    uint32_t threshold;
} Dropout;

INLINE uint64_t mixed(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

INLINE Dropout start_dropout(const Problem *p, long token, long head) {
    Dropout dropout = {.threshold = fmin(p->dropout * 0x1p32, UINT32_MAX)};
    uint64_t counter = mixed(p->seed ^ mixed(token * p->heads + head));
    uint32_t words[4 * LANES];
    for (int i = 0; i < 4 * LANES; i++) words[i] = mixed(counter += 0x9e3779b97f4a7c15);
    memcpy(dropout.state, words, sizeof words);
    return dropout;
}

INLINE Floats drop(Dropout *dropout, Floats values) {
    if (!dropout->threshold) return values;
    Bits *s = dropout->state, random = s[0] + s[3], shifted = s[1] << 9;
    s[2] ^= s[0], s[3] ^= s[1], s[1] ^= s[2], s[0] ^= s[3], s[2] ^= shifted;
    s[3] = s[3] << 11 | s[3] >> 21;
    return choose(random >= dropout->threshold, values, (Floats){0});
}

INLINE float kept_scale(const Problem *p) { return p->dropout < 1 ? 1 / (1 - p->dropout) : 0; }

// out = (add ? out : 0) + left @ right, where `columns` is a multiple of TILE_COLUMNS.
static void multiply(long rows, long columns, long depth, Matrix left, Matrix right, Matrix out,
                     int add) {
    for (long j = 0; j < columns; j += TILE_COLUMNS) {
        long i = 0;
        Matrix panel = from(right, 0, j);
        for (; i + TILE_ROWS <= rows; i += TILE_ROWS) {
            tile(TILE_ROWS, 1, depth, from(left, i, 0), panel, from(out, i, j), add);
        }
        for (; i + 4 <= rows; i += 4) {
            tile(4, 1, depth, from(left, i, 0), panel, from(out, i, j), add);
        }
        for (; i < rows; i++) tile(1, 1, depth, from(left, i, 0), panel, from(out, i, j), add);
    }
}

static void copy(long rows, long columns, Matrix source, float factor, Matrix out) {
    for (long i = 0; i < rows; i++) {
        const float *restrict row = element(source, i, 0);
        float *restrict target = element(out, i, 0);
        if (source.column_step == 1 && out.column_step == 1) {
            __builtin_prefetch(element(source, i + 8, 0));
#pragma omp simd
            for (long j = 0; j < columns; j++) target[j] = factor * row[j];
        } else {
            for (long j = 0; j < columns; j++) *element(out, i, j) = factor * *element(source, i, j);
        }
    }
}

// Take the next [rows, columns] of a thread's scratch memory, zeroed.
static Matrix take(float **scratch, long rows, long columns) {
    Matrix matrix = dense(memset(*scratch, 0, rows * columns * sizeof(float)), columns);
    *scratch += rows * columns;
    return matrix;
}

// A bound on what `take` hands out for one head, in either direction.
long attention_scratch_floats(const Problem *p) {
    long width = round_up(p->head_size, TILE_COLUMNS);
    return p->longest * (4 * width + QUERIES) + QUERIES * (5 * width + 2 * KEYS + 2);
}

INLINE long first_key(const Problem *p, long query) {
    return query < p->window ? 0 : query - p->window + 1;
}

// Score `count` keys from `key` against the tile of queries from `query`; hidden ones get -inf.
static void score(const Problem *p, Matrix keys, long key, long count, Matrix queries_t, long query,
                  Matrix scores) {
    multiply(count, QUERIES, p->head_size, from(keys, key, 0), queries_t, scores, 0);
    for (long j = 0; j < count; j++) {
        long first = key + j - query, end = first + p->window;  // the queries that see this key
        for (long i = 0; i < first; i++) *element(scores, j, i) = -INFINITY;
        for (long i = end; i < QUERIES; i++) *element(scores, j, i) = -INFINITY;
    }
}

static void forward_head(const Problem *p, long start, long length, long head, float *scratch) {
    long size = p->head_size, column = head * size;
    Matrix keys = take(&scratch, length, size), values = take(&scratch, length, size);
    copy(length, size, from(p->key, start, head / p->group * size), 1, keys);
    copy(length, size, from(p->value, start, head / p->group * size), 1, values);
    for (long query = 0; query < length; query += QUERIES) {
        long count = smaller(QUERIES, length - query), token = start + query;
        long first = first_key(p, query), seen = query + count - first;
        float *rest = scratch;
        Matrix queries_t = take(&rest, size, QUERIES), output_t = take(&rest, size, QUERIES);
        Matrix scores = dense(rest, QUERIES);
        copy(count, size, from(p->query, token, column), p->scale * M_LOG2E, transposed(queries_t));

        Floats top[QUERY_VECTORS], total[QUERY_VECTORS] = {0};
        for (int i = 0; i < QUERY_VECTORS; i++) top[i] = (Floats){0} - INFINITY;
        for (long key = 0; key < seen; key += KEYS) {
            long block = smaller(KEYS, seen - key);
            score(p, keys, first + key, block, queries_t, query, from(scores, key, 0));
            for (long j = key; j < key + block; j++) {
                Floats *row = (Floats *)element(scores, j, 0);
                UNROLLED for (int i = 0; i < QUERY_VECTORS; i++) {
                    top[i] = choose(row[i] > top[i], row[i], top[i]);
                }
            }
        }
        Dropout dropout = start_dropout(p, token, head);
        for (long key = 0; key < seen; key += KEYS) {
            long block = smaller(KEYS, seen - key);
            for (long j = key; j < key + block; j++) {
                Floats *row = (Floats *)element(scores, j, 0);
                for (int i = 0; i < QUERY_VECTORS; i++) {
                    Floats weight = power_of_two(row[i] - top[i]);
                    total[i] += weight;
                    row[i] = drop(&dropout, weight);
                }
            }
            Matrix values_t = transposed(from(values, first + key, 0));
            multiply(size, QUERIES, block, values_t, from(scores, key, 0), output_t, 1);
        }
        for (long i = 0; i < count; i++) {
            float sum = total[i / LANES][i % LANES];
            *element(p->log_totals, token + i, head) = top[i / LANES][i % LANES] + log2f(sum);
            copy(1, size, from(transposed(output_t), i, 0), kept_scale(p) / sum,
                 from(p->output, token + i, column));
        }
    }
}

static void backward_head(const Problem *p, long start, long length, long head, float *scratch) {
    long size = p->head_size, width = round_up(size, TILE_COLUMNS), column = head * size;
    Matrix keys = take(&scratch, length, size), values = take(&scratch, length, size);
    Matrix d_keys = take(&scratch, length, width), d_values = take(&scratch, length, width);
    Matrix scores = take(&scratch, KEYS, QUERIES), d_scores = take(&scratch, KEYS, QUERIES);
    copy(length, size, from(p->key, start, head / p->group * size), 1, keys);
    copy(length, size, from(p->value, start, head / p->group * size), 1, values);
    for (long query = 0; query < length; query += QUERIES) {
        long count = smaller(QUERIES, length - query), token = start + query;
        float *rest = scratch;
        Matrix queries = take(&rest, QUERIES, width), queries_t = take(&rest, size, QUERIES);
        Matrix d_output = take(&rest, QUERIES, width), d_output_t = take(&rest, size, QUERIES);
        Matrix d_queries_t = take(&rest, size, QUERIES);
        float *log_total = take(&rest, 1, QUERIES).at, *expected = take(&rest, 1, QUERIES).at;
        copy(count, size, from(p->query, token, column), p->scale * M_LOG2E, queries);
        copy(count, size, from(p->d_output, token, column), kept_scale(p), d_output);
        copy(count, size, queries, 1, transposed(queries_t));
        copy(count, size, d_output, 1, transposed(d_output_t));
        for (long i = 0; i < count; i++) {
            float *output = element(p->output, token + i, column), sum = 0;
            float *gradient = element(p->d_output, token + i, column);
#pragma omp simd reduction(+ : sum)
            for (long j = 0; j < size; j++) sum += output[j] * gradient[j];
            expected[i] = sum;
            log_total[i] = *element(p->log_totals, token + i, head);
        }

        Dropout dropout = start_dropout(p, token, head);
        for (long key = first_key(p, query); key < query + count; key += KEYS) {
            long block = smaller(KEYS, query + count - key);
            score(p, keys, key, block, queries_t, query, scores);
            multiply(block, QUERIES, size, from(values, key, 0), d_output_t, d_scores, 0);
            for (long j = 0; j < block; j++) {
                Floats *row = (Floats *)element(scores, j, 0);
                Floats *d_row = (Floats *)element(d_scores, j, 0);
                for (int i = 0; i < QUERY_VECTORS; i++) {
                    Floats weight = power_of_two(row[i] - ((Floats *)log_total)[i]);
                    row[i] = drop(&dropout, weight);
                    d_row[i] = d_row[i] * row[i] - weight * ((Floats *)expected)[i];
                }
            }
            multiply(block, width, count, scores, d_output, from(d_values, key, 0), 1);
            multiply(block, width, count, d_scores, queries, from(d_keys, key, 0), 1);
            multiply(size, QUERIES, block, transposed(from(keys, key, 0)), d_scores, d_queries_t, 1);
        }
        copy(count, size, transposed(d_queries_t), p->scale, from(p->d_query, token, column));
    }
    copy(length, size, d_keys, M_LN2, from(p->d_key, start, column));
    copy(length, size, d_values, 1, from(p->d_value, start, column));
}

// `scratch` holds attention_scratch_floats for each thread.
void attention(const Problem *p, long backward, float *scratch, long threads) {
#pragma omp parallel for schedule(dynamic) collapse(2) num_threads(threads)
    for (long document = 0; document < p->documents; document++) {
        for (long head = 0; head < p->heads; head++) {
            long start = p->borders[document], length = p->borders[document + 1] - start;
            float *own = scratch + omp_get_thread_num() * attention_scratch_floats(p);
            (backward ? backward_head : forward_head)(p, start, length, head, own);
        }
    }
}
