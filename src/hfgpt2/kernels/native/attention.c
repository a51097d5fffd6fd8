// Causal attention with dropout, forward and backward, one head of one document to a thread.
//
// Scores are laid out [keys, QUERIES], so each vector lane follows one query and the softmax needs
// no sums across lanes. They never leave the cache. Sums and the softmax are in fp32. Where the
// processor multiplies bf16, a bf16 model's weights of attention are rounded to it, as on a GPU.
#include <math.h>
#include <omp.h>

#include "tile.h"

enum { QUERIES = 64, QUERY_VECTORS = QUERIES / LANES, KEYS = 96 };

// Views are [tokens, heads * head_size], but log_totals is [tokens, heads], in fp32. Each `group` of
// neighbouring heads shares one head of key and value, and has a gradient for it of its own.
typedef struct {
    View query, key, value, output, log_totals, d_output, d_query, d_key, d_value;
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

INLINE int is_paired(const Problem *p) { return CAN_PAIR && p->query.is_bf16; }

INLINE void multiply_words(const int paired, long rows, long columns, long depth, Matrix left,
                           Matrix right, Matrix base, Matrix out) {
    for (long j = 0; j < columns; j += TILE_COLUMNS) {
        Matrix panel = from(right, 0, j);
        for (long i = 0; i < rows;) {
            Matrix own = from(left, i, 0), start = from_if_any(base, i, j), sums = from(out, i, j);
            if (i + TILE_ROWS <= rows) {
                tile(TILE_ROWS, 1, paired, depth, own, panel, start, sums, NOTHING), i += TILE_ROWS;
            } else if (i + 4 <= rows) {
                tile(4, 1, paired, depth, own, panel, start, sums, NOTHING), i += 4;
            } else {
                tile(1, 1, paired, depth, own, panel, start, sums, NOTHING), i += 1;
            }
        }
    }
}

// out = (add ? out : 0) + left @ right, where `columns` is a multiple of TILE_COLUMNS.
static void multiply(const Problem *p, long rows, long columns, long depth, Matrix left,
                     Matrix right, Matrix out, int add) {
    if (is_paired(p)) {
        multiply_words(1, rows, columns, words(depth, 1), left, right, add ? out : NOTHING, out);
    } else {
        multiply_words(0, rows, columns, depth, left, right, add ? out : NOTHING, out);
    }
}

// Take the next [rows, columns] of a thread's scratch memory.
INLINE Matrix room(float **scratch, long rows, long columns) {
    Matrix matrix = dense(*scratch, columns);
    *scratch += rows * columns;
    return matrix;
}

static Matrix zeros(float **scratch, long rows, long columns) {
    memset(*scratch, 0, rows * columns * sizeof(float));
    return room(scratch, rows, columns);
}

// A head's columns, padded with zeros to whole tiles.
INLINE long padded_size(const Problem *p) { return round_up(p->head_size, TILE_COLUMNS); }

// The first `count` tokens of one head, then rows of zeros up to `rows`.
static Matrix load_head(const Problem *p, float **scratch, long rows, long count, View head) {
    Matrix out = zeros(scratch, rows, padded_size(p));
    for (long i = 0; i < count; i++) {
        for (long j = 0; j < p->head_size; j += LANES) {
            __builtin_prefetch(part(head, i + 8, j).at);
            *(Floats *)element(out, i, j) = load(part(head, i, 0), j, p->head_size);
        }
    }
    return out;
}

// Both sizes are rounded up to a multiple of 4.
static Matrix transpose(float **scratch, long rows, long columns, Matrix source) {
    Matrix out = room(scratch, round_up(columns, 4), round_up(rows, 4));
    for (long i = 0; i < rows; i += 4) {
        for (long j = 0; j < columns; j += 4) {
            transpose_four(element(source, i, j), source.row_step, element(out, j, i), out.row_step);
        }
    }
    return out;
}

// The bf16 numbers of one vector and then those of the next.
INLINE Floats side_by_side(Floats first, Floats second) {
#if CAN_PAIR
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
#endif
    return first;
}

// A dense matrix as the operand of a product that sums over its columns.
static Matrix by_columns(const Problem *p, float **scratch, long rows, Matrix source) {
    if (!is_paired(p)) return source;
    Matrix out = room(scratch, rows, source.row_step / 2);
    Floats *vectors = (Floats *)source.at;
    for (long i = 0; i < rows * out.row_step / LANES; i++) {
        ((Floats *)out.at)[i] = side_by_side(vectors[2 * i], vectors[2 * i + 1]);
    }
    return out;
}

// The same for a sum over its rows.
static Matrix by_rows(const Problem *p, float **scratch, long rows, Matrix source) {
    if (!is_paired(p)) return source;
    typedef uint16_t Pairs __attribute__((vector_size(4 * LANES)));
    Pairs alternating;
    UNROLLED for (int i = 0; i < LANES; i++) alternating[2 * i] = i, alternating[2 * i + 1] = LANES + i;
    Matrix out = room(scratch, words(rows, 1), source.row_step);
    for (long i = 0; i < rows; i += 2) {
        for (long j = 0; j < source.row_step; j += LANES) {
            Floats second = i + 1 < rows ? *(Floats *)element(source, i + 1, j) : (Floats){0};
            Pairs both = (Pairs)side_by_side(*(Floats *)element(source, i, j), second);
#if CAN_PAIR
            both = __builtin_shuffle(both, alternating);
#endif
            *(Floats *)element(out, i / 2, j) = (Floats)both;
        }
    }
    return out;
}

// A tile of queries or of their gradients, as the right operand of a sum over a head's columns.
static Matrix across_lanes(const Problem *p, float **scratch, Matrix rows) {
    Matrix operand = by_columns(p, scratch, QUERIES, rows);
    return transpose(scratch, QUERIES, words(p->head_size, is_paired(p)), operand);
}

// A bound on what one head takes, in either direction.
long attention_scratch_floats(const Problem *p) {
    long width = padded_size(p);
    return (p->longest + 1) * (6 * width + QUERIES) + QUERIES * (10 * width + 4 * KEYS + 2);
}

// Even, so that a block of keys starts at a pair.
INLINE long first_key(const Problem *p, long query) {
    return query < p->window ? 0 : (query - p->window + 1) / 2 * 2;
}

// Score `count` keys from `key` against the tile of queries from `query`; hidden ones get -inf.
// The scale comes later, as it would round a query of bf16 a second time.
static void score(const Problem *p, Matrix keys, long key, long count, Matrix queries_t, long query,
                  Matrix scores) {
    multiply(p, count, QUERIES, p->head_size, from(keys, key, 0), queries_t, scores, 0);
    for (long j = 0; j < count; j++) {
        long first = key + j - query, end = first + p->window;  // the queries that see this key
        for (long i = 0; i < first; i++) *element(scores, j, i) = -INFINITY;
        for (long i = end; i < QUERIES; i++) *element(scores, j, i) = -INFINITY;
    }
}

// Rounded, and not fused with the subtraction that follows, so the best score less the top is 0.
INLINE Floats scaled(Floats scores, float factor) {
    scores *= factor;
    asm("" : "+v"(scores));
    return scores;
}

static void forward_head(const Problem *p, long start, long length, long head, float *scratch) {
    long size = p->head_size, column = head * size, shared = head / p->group * size;
    float to_base_2 = p->scale * M_LOG2E;
    Matrix keys = load_head(p, &scratch, length, length, part(p->key, start, shared));
    Matrix values = load_head(p, &scratch, length, length, part(p->value, start, shared));
    keys = by_columns(p, &scratch, length, keys);
    Matrix values_t = transposed(by_rows(p, &scratch, length, values));
    for (long query = 0; query < length; query += QUERIES) {
        long count = smaller(QUERIES, length - query), token = start + query;
        long first = first_key(p, query), seen = query + count - first;
        float *rest = scratch;
        Matrix queries = load_head(p, &rest, QUERIES, count, part(p->query, token, column));
        Matrix queries_t = across_lanes(p, &rest, queries);
        Matrix output_t = zeros(&rest, padded_size(p), QUERIES), scores = room(&rest, seen, QUERIES);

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
        for (int i = 0; i < QUERY_VECTORS; i++) top[i] = scaled(top[i], to_base_2);
        Dropout dropout = start_dropout(p, token, head);
        for (long key = 0; key < seen; key += KEYS) {
            long block = smaller(KEYS, seen - key);
            for (long j = key; j < key + block; j++) {
                Floats *row = (Floats *)element(scores, j, 0);
                for (int i = 0; i < QUERY_VECTORS; i++) {
                    Floats weight = power_of_two(scaled(row[i], to_base_2) - top[i]);
                    total[i] += weight;
                    row[i] = drop(&dropout, weight);
                }
            }
            float *spare = rest;
            multiply(p, size, QUERIES, block, from(values_t, 0, words(first + key, is_paired(p))),
                     by_rows(p, &spare, block, from(scores, key, 0)), output_t, 1);
        }
        Matrix output = transpose(&rest, padded_size(p), count, output_t);
        for (long i = 0; i < count; i++) {
            float sum = total[i / LANES][i % LANES];
            *(float *)part(p->log_totals, token + i, head).at = top[i / LANES][i % LANES] + log2f(sum);
            store_rows(1, size, from(output, i, 0), kept_scale(p) / sum,
                       part(p->output, token + i, column));
        }
    }
}

static void backward_head(const Problem *p, long start, long length, long head, float *scratch) {
    long size = p->head_size, width = padded_size(p);
    long column = head * size, shared = head / p->group * size;
    float to_base_2 = p->scale * M_LOG2E, kept = kept_scale(p);
    Matrix keys = load_head(p, &scratch, length, length, part(p->key, start, shared));
    Matrix values = load_head(p, &scratch, length, length, part(p->value, start, shared));
    Matrix keys_t = transposed(by_rows(p, &scratch, length, keys));
    keys = by_columns(p, &scratch, length, keys), values = by_columns(p, &scratch, length, values);
    Matrix d_keys = zeros(&scratch, length, width), d_values = zeros(&scratch, length, width);
    Matrix scores = room(&scratch, KEYS, QUERIES), d_scores = room(&scratch, KEYS, QUERIES);
    for (long query = 0; query < length; query += QUERIES) {
        long count = smaller(QUERIES, length - query), token = start + query;
        float *rest = scratch;
        Matrix queries = load_head(p, &rest, QUERIES, count, part(p->query, token, column));
        Matrix d_output = load_head(p, &rest, QUERIES, count, part(p->d_output, token, column));
        float *log_total = zeros(&rest, 1, QUERIES).at, *expected = zeros(&rest, 1, QUERIES).at;
        for (long i = 0; i < count; i++) {
            Floats sums = {0};
            for (long j = 0; j < size; j += LANES) {
                Floats output = load(part(p->output, token + i, column), j, size);
                sums += output * *(Floats *)element(d_output, i, j);
            }
            expected[i] = lane_sum(sums);
            log_total[i] = *(float *)part(p->log_totals, token + i, head).at;
        }
        Matrix queries_t = across_lanes(p, &rest, queries);
        Matrix d_output_t = across_lanes(p, &rest, d_output);
        Matrix d_queries_t = zeros(&rest, width, QUERIES);
        queries = by_rows(p, &rest, count, queries), d_output = by_rows(p, &rest, count, d_output);

        Dropout dropout = start_dropout(p, token, head);
        for (long key = first_key(p, query); key < query + count; key += KEYS) {
            long block = smaller(KEYS, query + count - key);
            score(p, keys, key, block, queries_t, query, scores);
            multiply(p, block, QUERIES, size, from(values, key, 0), d_output_t, d_scores, 0);
            for (long j = 0; j < block; j++) {
                Floats *row = (Floats *)element(scores, j, 0);
                Floats *d_row = (Floats *)element(d_scores, j, 0);
                for (int i = 0; i < QUERY_VECTORS; i++) {
                    Floats exponent = scaled(row[i], to_base_2) - ((Floats *)log_total)[i];
                    Floats weight = power_of_two(exponent);
                    row[i] = drop(&dropout, weight);
                    d_row[i] = d_row[i] * kept * row[i] - weight * ((Floats *)expected)[i];
                }
            }
            float *spare = rest;
            multiply(p, block, width, count, by_columns(p, &spare, block, scores), d_output,
                     from(d_values, key, 0), 1);
            multiply(p, block, width, count, by_columns(p, &spare, block, d_scores), queries,
                     from(d_keys, key, 0), 1);
            multiply(p, size, QUERIES, block, from(keys_t, 0, words(key, is_paired(p))),
                     by_rows(p, &spare, block, d_scores), d_queries_t, 1);
        }
        store_rows(count, size, transpose(&rest, width, count, d_queries_t), p->scale,
                   part(p->d_query, token, column));
    }
    store_rows(length, size, d_keys, p->scale, part(p->d_key, start, column));
    store_rows(length, size, d_values, kept, part(p->d_value, start, column));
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
