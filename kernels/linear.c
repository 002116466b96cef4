// Matmuls with a packed weight, and lookups in one. The references are F.linear and F.embedding.
//
// A weight is cut into panels of PANEL outputs, each stored input by input, so that a matmul reads
// memory in order. Bfloat16 keeps two inputs side by side: [panels, inputs / 2, PANEL, 2].
// Each output has a lane to itself, and adds its terms in the order of the inputs.
#include "runtime/kernel.h"

enum { PANEL = 2 * LANES };
enum { CHUNK = 32 };  // inputs; a weight is padded to whole chunks and panels
enum { TILE = REGISTERS * 3 / 8 };  // rows, each with two registers of sums
enum { BLOCK = 8 * TILE };  // rows that portion one trip through the weight
enum { STREAMS = 4 };  // panels that a single row takes at once

const long panel_outputs = PANEL;
const long chunk_inputs = CHUNK;
const bool has_matrices = HAS_MATRICES;
const bool has_pairs = HAS_PAIR_PRODUCTS;

INLINE bool in_pairs(long dtype) { return HAS_PAIR_PRODUCTS && dtype == BFLOAT16; }
INLINE bool in_matrices(long dtype) { return HAS_MATRICES && dtype == BFLOAT16; }
INLINE long chunk_floats(long dtype) { return in_pairs(dtype) ? CHUNK / 2 : CHUNK; }

// With few rows, a tile takes several panels. Memory delivers several runs faster than one.
INLINE int panels_for(long rows) { return rows == 1 ? STREAMS : 2 * rows <= TILE ? 2 : 1; }

// From the weights of two inputs, those of one input for one half of the panel.
INLINE Floats widen(long dtype, const char *two_inputs, int input, int half) {
    if (dtype == BFLOAT16) {
        Words pairs = (Words)load(two_inputs + half * sizeof(Words), LANES);
        return input ? second_of(pairs) : first_of(pairs);
    }
    const char *weights = two_inputs + (input * PANEL + half * LANES) * bytes_of(dtype);
    return dtype == FLOAT16 ? load_float16(weights) : load(weights, LANES);
}

// Lays a tile's rows out as [chunks, rows, CHUNK], in the thread's own cache.
static void gather(float *to, const Tensor *x, long first, long rows, long dtype) {
    for (long start = 0; start < width_of(x); start += CHUNK) {
        for (long row = first; row < first + rows; row++) {
            const float *from = row_of(x, row) + start;
            long left = width_of(x) - start;
            UNROLL for (int i = 0; i < CHUNK; i += 2 * LANES) {
                Floats low = load(from + i, left - i);
                Floats high = load(from + i + LANES, left - i - LANES);
                if (in_pairs(dtype)) {
                    save(to + i / 2, to_pairs(low, high), LANES);
                } else if (in_matrices(dtype)) {
                    save(to, to_pairs(low, high), LANES);
                    save(to + LANES, to_pairs(remainder_of(low), remainder_of(high)), LANES);
                } else {
                    save(to + i, low, LANES);
                    save(to + i + LANES, high, LANES);
                }
            }
            to += chunk_floats(dtype);
        }
    }
}

typedef struct {
    const float *x;  // as `gather` left it
    long chunks;
    const char *weights[STREAMS];
    // While it multiplies, it asks memory for the weights that lie this many bytes further on.
    long ahead;
    long lag;  // that distance shrinks by so much with each pair of inputs
    Floats sums[2 * MATRIX_ROWS][2];  // [panel * rows + row, half of the panel]
} Tile;

// Adds what two inputs give one panel, for each of the rows.
INLINE void add_pair(Floats (*sums)[2], const char *weights, const float *x, long dtype, int rows) {
    if (in_pairs(dtype)) {
        Floats low = load(weights, LANES);
        Floats high = load(weights + sizeof low, LANES);
        UNROLL for (int row = 0; row < rows; row++) {
            sums[row][0] = multiply_add_pairs(low, x + row * CHUNK / 2, sums[row][0]);
            sums[row][1] = multiply_add_pairs(high, x + row * CHUNK / 2, sums[row][1]);
        }
        return;
    }
    UNROLL for (int input = 0; input < 2; input++) {
        Floats low = widen(dtype, weights, input, 0);
        Floats high = widen(dtype, weights, input, 1);
        UNROLL for (int row = 0; row < rows; row++) {
            scale_add_both(sums[row], low, high, x + row * CHUNK + input, row);
        }
        __asm__ volatile("" : "+r"(weights), "+r"(x));  // there is no register to keep them in
    }
}

INLINE void multiply(Tile *tile, const long dtype, const int rows, const int panels) {
    const long pair_bytes = 2 * PANEL * bytes_of(dtype);
    const long pair_floats = in_pairs(dtype) ? 1 : 2;
    const long lag = tile->lag;
    long ahead = tile->ahead;
    Floats sums[TILE][2];
    UNROLL for (int i = 0; i < panels * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    for (long chunk = 0; chunk < tile->chunks; chunk++) {
        const float *x = tile->x + chunk * rows * chunk_floats(dtype);
        _Pragma("GCC unroll 1") for (long pair = 0; pair < CHUNK / 2; pair++, ahead -= lag) {
            UNROLL for (int p = 0; p < panels; p++) {
                const char *weights = tile->weights[p] + (chunk * CHUNK / 2 + pair) * pair_bytes;
                UNROLL for (int i = 0; i < pair_bytes; i += CACHE_LINE) {
                    __builtin_prefetch(weights + ahead + i);
                }
                add_pair(sums + p * rows, weights, x + pair * pair_floats, dtype, rows);
            }
        }
    }
    UNROLL for (int i = 0; i < panels * rows; i++) {
        tile->sums[i][0] = sums[i][0];
        tile->sums[i][1] = sums[i][1];
    }
}

// Two panels on the matrix unit. It takes only bfloat16, so each input has two parts: a rounded
// one, and the remainder. Registers 0 to 3 hold sums, 4 and 5 those parts, and 6 and 7 weights.
static void multiply_matrices(Tile *tile, long rows, long number, long tiles) {
    const long chunk_bytes = CHUNK * PANEL * bytes_of(BFLOAT16);
    // Several tiles each ask memory for a part of the next panels, so that it never idles.
    const long portion = cdiv(chunk_bytes / 2 / CACHE_LINE, tiles) * CACHE_LINE;
    long next = tiles == 1 ? chunk_bytes : tile->chunks * (chunk_bytes + number * 2 * portion);
#define ADD_HALF(sums, pairs, p, half)                                                  \
    for (long i = half * portion; i < (half + 1) * portion; i += CACHE_LINE) {              \
        __builtin_prefetch(tile->weights[p] + next + i);                                \
    }                                                                                   \
    LOAD_MATRIX(pairs, tile->weights[p] + chunk * chunk_bytes + half * sizeof(Floats)); \
    MULTIPLY_ADD_MATRICES(sums, 4, pairs);                                              \
    MULTIPLY_ADD_MATRICES(sums, 5, pairs)
    start_matrices(rows);
    for (long chunk = 0; chunk < tile->chunks; chunk++, next += 2 * portion) {
        LOAD_MATRIX(4, tile->x + chunk * rows * CHUNK);
        LOAD_MATRIX(5, tile->x + chunk * rows * CHUNK + LANES);
        ADD_HALF(0, 6, 0, 0);
        ADD_HALF(1, 7, 0, 1);
        ADD_HALF(2, 6, 1, 0);
        ADD_HALF(3, 7, 1, 1);
    }
    SAVE_MATRIX(tile->sums[0], 0);
    SAVE_MATRIX(tile->sums[0] + 1, 1);
    SAVE_MATRIX(tile->sums[rows], 2);
    SAVE_MATRIX(tile->sums[rows] + 1, 3);
    end_matrices();
}

// One copy of `multiply` for each dtype and shape of tile.
static void multiply_any(Tile *tile, long dtype, long rows, long panels) {
#define SHAPE(n, p)                                            \
    if (rows == n && panels == p && n <= TILE) {               \
        if (dtype == FLOAT32) multiply(tile, FLOAT32, n, p);   \
        if (dtype == BFLOAT16) multiply(tile, BFLOAT16, n, p); \
        if (dtype == FLOAT16) multiply(tile, FLOAT16, n, p);   \
    }
#define ROWS(n) SHAPE(n, panels_for(n))
    SHAPE(TILE / 2, 1)  // the least of several tiles, which all take one panel
    ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
    ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
}

// out = x @ weight.T + bias. A task is a block of rows times a few panels.
void linear(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *out = tensors[0], *x = tensors[1], *weight = tensors[2], *bias = tensors[3];
    long dtype = weight->dtype;
    long panel_bytes = weight->stride[0] * bytes_of(dtype);
    long rows = rows_of(x);
    long panels = in_matrices(dtype) ? 2 : panels_for(rows);
    long groups = cdiv(weight->size[0], panels);
    long blocks = cdiv(rows, BLOCK);
    Tile tile = {.chunks = cdiv(width_of(x), CHUNK)};
    long row_floats = tile.chunks * chunk_floats(dtype);
    float *gathered = scratch(worker, min(rows, BLOCK) * row_floats * sizeof(float));
    if (!gathered) return;

    long gathered_block = -1;
    FOR_TASKS(task, blocks * groups) {
        long block = task / groups;
        long group = task % groups;
        long start = rows * block / blocks;
        long count = rows * (block + 1) / blocks - start;
        long tiles = cdiv(count, in_matrices(dtype) ? MATRIX_ROWS : TILE);
        for (long p = 0; p < panels; p++) {  // the last group may repeat a panel, for nothing
            long panel = min(group + p * groups, weight->size[0] - 1);
            tile.weights[p] = (const char *)weight->data + panel * panel_bytes;
        }
        for (long t = 0; t < tiles; t++) {
            long first = count * t / tiles;
            long height = count * (t + 1) / tiles - first;
            float *mine = gathered + first * row_floats;
            if (block != gathered_block) gather(mine, x, start + first, height, dtype);
            tile.x = mine;
            for (long p = 0; p < panels; p++) {
                for (long row = start + first; row < start + first + height; row++) {
                    claim(row_of(out, row) + (group + p * groups) * PANEL);
                }
            }
            if (in_matrices(dtype)) {
                multiply_matrices(&tile, height, t, tiles);
            } else {
                // Several tiles each ask for a part of the next panel, so that memory never idles.
                long pair_bytes = 2 * PANEL * bytes_of(dtype);
                tile.ahead = tiles == 1 ? AHEAD / panels : panel_bytes + panel_bytes * t / tiles;
                tile.lag = pair_bytes - cdiv(pair_bytes, tiles);
                multiply_any(&tile, dtype, height, panels);
            }
            for (long p = 0; p < panels; p++) {
                for (long half = 0; half < 2; half++) {
                    long column = (group + p * groups) * PANEL + half * LANES;
                    long left = width_of(out) - column;
                    for (long row = 0; row < height && left > 0; row++) {
                        Floats sum = tile.sums[p * height + row][half];
                        if (bias->data) sum += load(row_of(bias, 0) + column, left);
                        save(row_of(out, start + first + row) + column, sum, left);
                    }
                }
            }
        }
        gathered_block = block;
    }
}

// out[b, t] = weight[ids[b, t]]. numbers: the weight's rows, less its padding.
void embedding(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *out = tensors[0], *ids = tensors[1], *weight = tensors[2];
    long bytes = bytes_of(weight->dtype);
    FOR_TASKS(row, rows_of(out)) {
        long id = integer_at(ids, row / width_of(ids), row % width_of(ids));
        if (!in_range(worker, id, numbers[0])) continue;
        const char *panel = (const char *)weight->data + id / PANEL * weight->stride[0] * bytes;
        for (long input = 0; input < width_of(out); input++) {
            const char *two_inputs = panel + input / 2 * 2 * PANEL * bytes;
            Floats weights = widen(weight->dtype, two_inputs, input % 2, id % PANEL / LANES);
            row_of(out, row)[input] = weights[id % LANES];
        }
    }
}

// Fills panels, which start as zeros, from a weight [outputs, inputs].
void pack(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    enum { PIECE = 2 * CACHE_LINE };  // bytes of each row, so that the writes stay in the cache
    const Tensor *panels = tensors[0], *weight = tensors[1];
    long bytes = bytes_of(weight->dtype);
    long unit = panels->size[3] * bytes;  // one output's inputs that stay side by side
    long row_bytes = width_of(weight) * bytes;
    FOR_TASKS(panel, panels->size[0]) {
        const char *rows = (const char *)weight->data + panel * PANEL * row_bytes;
        char *packed = (char *)panels->data + panel * panels->stride[0] * bytes;
        for (long start = 0; start < row_bytes; start += PIECE) {
            long stop = min(start + PIECE, row_bytes);
            for (long lane = 0; lane < min(PANEL, rows_of(weight) - panel * PANEL); lane++) {
                for (long i = lane * PIECE; i < (lane + 1) * PIECE; i += CACHE_LINE) {
                    __builtin_prefetch(rows + (row_bytes + start) * PANEL + i, 0, 2);  // next panel
                    __builtin_prefetch(packed + stop * PANEL + i);
                }
                const char *from = rows + lane * row_bytes;
                char *to = packed + lane * unit;
                long i = start;
                for (; unit == 4 && i + 4 <= stop; i += 4) memcpy(to + i * PANEL, from + i, 4);
                for (; i < stop; i += 2) memcpy(to + i * PANEL, from + i, 2);
            }
        }
    }
}
