// Matmuls with a quantized weight, and lookups in one. The references are in quantized.py.
//
// Each output has a lane to itself. A group's sum is an exact integer, and the groups are added in
// order, so a row's result does not depend on the other rows or on the threads.
#include "quantized.h"
#include "runtime/dot.h"

enum { HEIGHT = REGISTERS < 32 ? 4 : 6 };  // rows in a tile, whose sums stay in registers
enum { BLOCK_ROWS = 48 };  // that share one trip through the weight
// As in linear.c, a lone tile reads several panels at once. On AMD's newer chips one is faster.
enum { PANELS = HAS_PAIR_PRODUCTS ? 1 : 4 };
enum { PARTS = OUTPUTS / LANES / 2 };  // of a panel, each of two vectors

// How a weight and its activations meet. Each has its own copy of the code.
typedef enum { NIBBLES_BY_BYTES, BYTES_BY_BYTES, BYTES_BY_SHORTS } Mode;
INLINE int weight_bits(Mode mode) { return mode == NIBBLES_BY_BYTES ? 4 : 8; }

// One group of one row of activations, in the order that the weights' words take them.
typedef struct {
    union {
        uint8_t bytes[GROUP];
        uint16_t shorts[GROUP];
    };
    float scale;
    int32_t correction;  // takes the weights' offset out of the sum
} Rounded;

INLINE void round_group(Rounded *restrict to, const float *x, const float *scales, float largest,
                        const Mode mode) {
    float scaled[GROUP];
    for (int i = 0; i < GROUP; i++) scaled[i] = x[i] * scales[i];
    float top = largest_size(scaled, GROUP);
    top = top < TINY ? TINY : top;
    float factor = largest / top;
    uint32_t whole[GROUP], total = 0;
    for (int i = 0; i < GROUP; i++) total += whole[i] = to_whole(scaled[i] * factor);
    for (int i = 0; i < GROUP && mode == NIBBLES_BY_BYTES; i++) to->bytes[i] = whole[i];
    for (int i = 0; i < GROUP && mode == BYTES_BY_SHORTS; i++) to->shorts[i] = whole[i];
    for (int i = 0; i < GROUP / 2 && mode == BYTES_BY_BYTES; i++) {
        to->shorts[i] = (whole[i] & 0xff) | whole[i + GROUP / 2] << 8;
    }
    to->scale = top / largest;
    bool has_offset = mode != BYTES_BY_BYTES || !SIGN_FLIP;
    to->correction = has_offset ? -offset_of(weight_bits(mode)) * total : 0;
}

// to[group][row], for `rows` rows of x.
INLINE void round_rows(Rounded *to, const float *x, long rows, long width, const Quantized *weight,
                       const Mode mode) {
    const float largest = (1 << (weight->input_bits - 1)) - 1;
    for (long row = 0; row < rows; row++) {
        for (long group = 0; group < weight->groups; group++) {
            const float *from = x + row * width + group * GROUP;
            long left = width - group * GROUP;
            float padded[GROUP];
            if (left < GROUP) {
                memset(padded, 0, sizeof padded);
                from = memcpy(padded, from, left * sizeof *x);
            }
            const float *scales = weight->input_scales + group * GROUP;
            round_group(to + group * rows + row, from, scales, largest, mode);
        }
    }
}

INLINE Ints unpack(Words words, int half, const Mode mode) {
    if (mode == NIBBLES_BY_BYTES) return (Ints)(words >> 4 * half & 0x0f0f0f0f);
    if (mode == BYTES_BY_BYTES) return (Ints)(words ^ SIGN_FLIP * 0x01010101u);
    return (Ints)(half ? (UShorts)words >> 8 : (UShorts)words & 0xff);
}

// Adds what one group gives 2 * LANES outputs, for each of the rows.
INLINE void add_group(Floats (*sums)[2], const uint32_t *words, const uint16_t *scales,
                      const Rounded *x, const int rows, const Mode mode) {
    const int bits = weight_bits(mode);
    const int halves = mode == BYTES_BY_BYTES ? 1 : 2;  // that a word is taken in
    const bool corrects_last = mode == NIBBLES_BY_BYTES && !HAS_BYTE_PRODUCTS;
    Ints whole[HEIGHT][2];
    UNROLL for (int row = 0; row < rows; row++) {
        whole[row][0] = whole[row][1] = corrects_last ? (Ints){0} : splat_word(&x[row].correction);
    }
    UNROLL for (int step = 0; step < halves * bits; step++) {
        int word = step / halves, half = step % halves;
        Ints weights[2];
        UNROLL for (int v = 0; v < 2; v++) {
            weights[v] = unpack((Words)load(words + word * OUTPUTS + v * LANES, LANES), half, mode);
        }
        UNROLL for (int row = 0; row < rows; row++) {
            Ints some = splat_word((const int32_t *)&x[row] + half * bits + word);
            UNROLL for (int v = 0; v < 2; v++) {
                Ints *sum = &whole[row][v];
                *sum = mode == BYTES_BY_SHORTS ? dot_shorts(weights[v], some, *sum)
                                               : dot_bytes(weights[v], some, *sum);
            }
        }
        __asm__ volatile("" : "+r"(words), "+r"(x));  // there is no register to keep them in
    }
    UNROLL for (int v = 0; v < 2; v++) {
        Floats scale = load_bfloat16(scales + v * LANES);
        UNROLL for (int row = 0; row < rows; row++) {
            Ints total = whole[row][v];
            if (corrects_last) total = byte_totals(total) + splat_word(&x[row].correction);
            Floats product = __builtin_convertvector(total, Floats) * scale;
            sums[row][v] = scale_add(product, &x[row].scale, sums[row][v]);
        }
    }
}

// A few rows times a few panels.
typedef struct {
    const Quantized *weight;
    const Tensor *out, *bias;
    long first_panel, panel_stride, panels;
    long first_row;
    const Rounded *x;  // [groups, x_stride], from that row on
    long x_stride;
    // With each group, it asks memory for `portion` more words, from `ahead` words on.
    long ahead, portion;
    Floats (*sums)[HEIGHT][2];  // [panels * PARTS]
} QuantizedTile;

// The words from `at` on, and the scales that go with them. Past a panel's last come the next's.
INLINE void ask_for_words(const Quantized *weight, long panel, long at, long count, int bits) {
    ask_for(words_of(weight, panel, 0) + at, count * sizeof *weight->words);
    ask_for(scales_of(weight, panel, 0) + (size_t)at / bits, count / bits * sizeof *weight->scales);
}

static void save_tile(const QuantizedTile *tile, long rows) {
    for (long i = 0; i < tile->panels * OUTPUTS; i += LANES) {
        long panel = tile->first_panel + i / OUTPUTS * tile->panel_stride;
        long column = panel * OUTPUTS + i % OUTPUTS;
        long left = width_of(tile->out) - column;
        for (long row = 0; row < rows && left > 0; row++) {
            Floats sums = tile->sums[i / LANES / 2][row][i / LANES % 2];
            if (tile->bias->data) sums += load(row_of(tile->bias, 0) + column, left);
            save(row_of(tile->out, tile->first_row + row) + column, sums, left);
        }
    }
}

INLINE void multiply_tile(const QuantizedTile *tile, const int rows, const Mode mode) {
    const int bits = weight_bits(mode);
    const Quantized weight = *tile->weight;
    const long panels = PANELS == 1 ? 1 : tile->panels;
    Floats sums[PANELS * PARTS][HEIGHT][2];
    for (long i = 0; i < panels * PARTS; i++) {
        UNROLL for (int row = 0; row < rows; row++) sums[i][row][0] = sums[i][row][1] = splat(0);
    }
    for (long group = 0; group < weight.groups; group++) {
        const Rounded *x = tile->x + group * tile->x_stride;
        for (long p = 0; p < panels; p++) {
            long panel = tile->first_panel + p * tile->panel_stride;
            ask_for_words(&weight, panel, tile->ahead + group * tile->portion, tile->portion, bits);
            _Pragma("GCC unroll 1") for (int part = 0; part < PARTS; part++) {
                const uint32_t *words = words_of(&weight, panel, group) + 2 * LANES * part;
                const uint16_t *scales = scales_of(&weight, panel, group) + 2 * LANES * part;
                add_group(sums[p * PARTS + part], words, scales, x, rows, mode);
            }
        }
    }
    for (long i = 0; i < panels * PARTS; i++) {
        UNROLL for (int j = 0; j < 2 * rows; j++) {
            tile->sums[i][j / 2][j % 2] = sums[i][j / 2][j % 2];
        }
    }
}

// All the rows of a block, tile by tile. There is one copy of `multiply_tile` for each height.
INLINE void multiply_block(QuantizedTile tile, long rows, const Mode mode) {
    const int bits = weight_bits(mode);
    const long line = CACHE_LINE / sizeof *tile.weight->words;
    long panel_words = tile.weight->groups * bits * OUTPUTS;
    long tiles = cdiv(rows, HEIGHT);
    Floats sums[PANELS * PARTS][HEIGHT][2];
    tile.sums = sums;
    tile.portion = cdiv(bits * OUTPUTS / line, tiles) * line;
    for (long t = 0; t < tiles; t++) {
        long height = rows >= 2 * HEIGHT ? HEIGHT : rows / (tiles - t);
        // Several tiles each ask for a part of the next panel, so that memory never idles.
        if (tiles > 1) tile.ahead = panel_words + panel_words * t / tiles;
#define ROWS_OF(n) if (height == n && n <= HEIGHT) multiply_tile(&tile, n, mode);
        ROWS_OF(1) ROWS_OF(2) ROWS_OF(3) ROWS_OF(4) ROWS_OF(5) ROWS_OF(6)
        save_tile(&tile, height);
        tile.first_row += height;
        tile.x += height;
        rows -= height;
    }
}

INLINE void multiply_quantized(Worker *worker, const Tensor *out, const Tensor *x,
                               const Quantized *weight, const Tensor *bias, const Mode mode) {
    const int bits = weight_bits(mode);
    long rows = rows_of(x);
    long blocks = cdiv(rows, BLOCK_ROWS);
    long threads = thread_count(worker);
    long most = rows <= HEIGHT ? PANELS : 1;
    // A task takes every so-manyth panel, so that the next task continues each of its runs.
    long stride = min(cdiv(weight->panels, most * threads) * threads, weight->panels);
    Rounded *rounded = scratch(worker, min(rows, BLOCK_ROWS) * weight->groups * sizeof *rounded);
    if (!rounded) return;
    ask_for(weight->input_scales, weight->groups * GROUP * sizeof(float));

    long rounded_block = -1;
    long following = -1;  // the task whose first words have been asked for
    FOR_TASKS(task, blocks * stride) {
        long block = task / stride;
        long start = rows * block / blocks;
        long count = rows * (block + 1) / blocks - start;
        QuantizedTile tile = {
            weight, out, bias, task % stride, stride, cdiv(weight->panels - task % stride, stride),
            start, rounded, count, .ahead = 2 * AHEAD / most / sizeof *weight->words,
        };
        for (long panel = tile.first_panel; panel < weight->panels; panel += stride) {
            if (task != following) ask_for_words(weight, panel, 0, tile.ahead, bits);
            for (long row = start; row < start + count; row++) {
                claim(row_of(out, row) + panel * OUTPUTS);
                claim(row_of(out, row) + panel * OUTPUTS + OUTPUTS / 2);
            }
        }
        following = task + 1;
        if (block != rounded_block) {
            round_rows(rounded, row_of(x, start), count, width_of(x), weight, mode);
        }
        rounded_block = block;
        multiply_block(tile, count, mode);
    }
}

// tensors: out, x, the weight's three, bias. numbers: its `input_bits`.
// A task is a block of rows times a few panels.
void quantized_linear(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *out = tensors[0], *x = tensors[1], *bias = tensors[5];
    Quantized weight = quantized_in(tensors + 2);
    weight.input_bits = numbers[0];
    if (weight.bits == 4) {
        multiply_quantized(worker, out, x, &weight, bias, NIBBLES_BY_BYTES);
    } else if (weight.input_bits == 8 && HAS_BYTE_PRODUCTS) {
        multiply_quantized(worker, out, x, &weight, bias, BYTES_BY_BYTES);
    } else {
        multiply_quantized(worker, out, x, &weight, bias, BYTES_BY_SHORTS);
    }
}

INLINE void look_up(float *to, long width, const Quantized *weight, long id, const int bits) {
    for (long group = 0; group < weight->groups; group++) {
        const uint32_t *words = words_of(weight, id / OUTPUTS, group) + id % OUTPUTS;
        float scale = from_bfloat16(scales_of(weight, id / OUTPUTS, group) + id % OUTPUTS);
        int32_t stored[GROUP];
        _Pragma("GCC unroll 32") for (int i = 0; i < GROUP; i++) {
            stored[i] = words[word_of(i, bits) * OUTPUTS] >> shift_of(i, bits) & ((1 << bits) - 1);
        }
        for (long i = 0; i < GROUP && group * GROUP + i < width; i += LANES) {
            long input = group * GROUP + i;
            Ints whole = (Ints)load(stored + i, LANES) - offset_of(bits);
            Floats scaled = __builtin_convertvector(whole, Floats) * scale;
            save(to + input, scaled * load(weight->input_scales + input, LANES), width - input);
        }
    }
}

// tensors: out, ids [B, T], the weight's three. numbers: the weight's rows, less its padding.
void quantized_embedding(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *out = tensors[0], *ids = tensors[1];
    Quantized weight = quantized_in(tensors + 2);
    FOR_TASKS(row, rows_of(out)) {
        long id = integer_at(ids, row / width_of(ids), row % width_of(ids));
        if (!in_range(worker, id, numbers[0])) continue;
        if (weight.bits == 4) look_up(row_of(out, row), width_of(out), &weight, id, 4);
        if (weight.bits == 8) look_up(row_of(out, row), width_of(out), &weight, id, 8);
    }
}
