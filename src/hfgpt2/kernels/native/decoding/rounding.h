// Round weights to INT8 or INT10, and lay them out as sum_groups reads them.
#include "linear.h"

// One group of a panel: for each input, a vector for each half of the outputs.
typedef Floats Tile[GROUP][2];

// Turns the tile into whole numbers. Returns their units as a step of BF16.
static Bits round_tile(Tile tile, float limit, Floats squared_errors[2]) {
    Floats units[2];
    for (int j = 0; j < 2; j++) {
        Floats top = {0}, damage = {0};
        for (long k = 0; k < GROUP; k++) {
            top = larger(top, larger(tile[k][j], -tile[k][j])), damage += tile[k][j] * 0;
        }
        // Up to the next bf16, so that no number passes the limit.
        units[j] = (Floats)(((Bits)(top / limit + 1e-30f) + 0xffff) & 0xffff0000) + damage;
        for (long k = 0; k < GROUP; k++) {
            Floats number = (tile[k][j] / units[j] + 0x1.8p23f) - 0x1.8p23f;
            Floats error = tile[k][j] - number * units[j];
            tile[k][j] = number, squared_errors[j] += error * error;
        }
    }
    return (Bits)units[0] >> 16 | ((Bits)units[1] & 0xffff0000);
}

// The numbers of inputs `k` and `k + 1`, side by side for each output.
INLINE Words paired(Tile tile, long k, int half) {
    Bits first = (Bits)__builtin_convertvector(tile[k][half], Mask);
    Bits second = (Bits)__builtin_convertvector(tile[k + 1][half], Mask);
    return (Words)((first & 0xffff) | second << 16);
}

static Words *write_numbers(long format, Tile tile, Words *step) {
    for (long first = 0; first < GROUP; first += 2 * RUN) {
        Words *low_bits = format == INT10 ? step++ : NULL, gathered = {0};
        for (int k = 0; k < RUN; k++) {
            Words a = paired(tile, first + 2 * k, 0), b = paired(tile, first + 2 * k, 1);
            *step++ = format == INT10 ? a << 6 | (b >> 4 & 63) : a << 8 | (b & 255);
            gathered |= (b & 15) << 4 * k;
        }
        if (low_bits) *low_bits = gathered;
    }
    return step;
}

// `layer` gives the shape and the room. `errors`, in whole panels, gets the square of the norm of
// each output's rounding.
void round_weights(const Linear *layer, const float *weights, long output_step, long input_step,
                   float *errors, long threads) {
    long format = layer->format, bytes = panel_bytes(format, layer->depth);
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long column = 0; column < layer->columns; column += PANEL) {
        Words *step = (Words *)(layer->weights + column / PANEL * bytes);
        Floats squared_errors[2] = {0};
        for (long first = 0; first < layer->depth; first += GROUP) {
            Tile tile = {0};
            for (long k = 0; k < smaller(GROUP, layer->depth - first); k++) {
                const float *row = weights + column * output_step + (first + k) * input_step;
                for (long i = 0; i < smaller(PANEL, layer->columns - column); i++) {
                    ((float *)tile[k])[i] = row[i * output_step];
                }
            }
            Bits units = round_tile(tile, format == INT10 ? 511 : 127, squared_errors);
            step = write_numbers(format, tile, step);
            *step++ = (Words)units;
        }
        memcpy(errors + column, squared_errors, sizeof squared_errors);
    }
}
