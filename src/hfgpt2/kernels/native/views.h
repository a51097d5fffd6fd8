// A tensor as Python passes it, in fp32 or bf16, and its rows as vectors of fp32.
#include "vectors.h"

typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2)));

// The steps count elements.
typedef struct {
    char *at;
    long row_step, column_step, is_bf16;
} View;

INLINE View part(View view, long row, long column) {
    view.at += (row * view.row_step + column * view.column_step) * (view.is_bf16 ? 2 : 4);
    return view;
}

INLINE View flipped(View v) { return (View){v.at, v.column_step, v.row_step, v.is_bf16}; }

// To the nearest, and ties to even. The result is in the low half of each lane.
INLINE Bits rounded_to_bf16(Floats x) {
    Bits bits = (Bits)choose(x == x, x, (Floats){0} + NAN);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Spelled out, since gcc would convert half a vector at a time.
INLINE Floats widened(const char *at) {
    Bits bits;
    asm("vpmovzxwd %1, %0" : "=v"(bits) : "m"(*(const Halves *)at));
    return (Floats)(bits << 16);
}

INLINE Floats load_whole(const char *at, long is_bf16) {
    return is_bf16 ? widened(at) : *(const Floats *)at;
}

INLINE void store_whole(char *at, long is_bf16, Floats values) {
    if (is_bf16) {
        Bits bits = rounded_to_bf16(values);
#if __GNUC__ >= 9 || defined(__clang__)
        *(Halves *)at = __builtin_convertvector(bits, Halves);
#else
        for (int i = 0; i < LANES; i++) (*(Halves *)at)[i] = bits[i];
#endif
    } else {
        *(Floats *)at = values;
    }
}

// The vector at `column` of a contiguous row. Its lanes from `end` on are 0, and are not read.
INLINE Floats load(View row, long column, long end) {
    long bytes = row.is_bf16 ? 2 : 4;
    if (__builtin_expect(column + LANES <= end, 1)) {
        return load_whole(row.at + bytes * column, row.is_bf16);
    }
    char tail[sizeof(Floats)] = {0};
    memcpy(tail, row.at + bytes * column, bytes * (end - column));
    return load_whole(tail, row.is_bf16);
}

INLINE void store(View row, long column, long end, Floats values) {
    long bytes = row.is_bf16 ? 2 : 4;
    if (__builtin_expect(column + LANES <= end, 1)) {
        store_whole(row.at + bytes * column, row.is_bf16, values);
        return;
    }
    char tail[sizeof(Floats)];
    store_whole(tail, row.is_bf16, values);
    memcpy(row.at + bytes * column, tail, bytes * (end - column));
}

INLINE float lane_sum(Floats values) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += values[i];
    return sum;
}
