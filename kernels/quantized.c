// Matmuls with a quantized weight, and lookups in one. The references are in quantized.py.
//
// Each output has a lane to itself. A group's sum is an exact integer, and the groups are added in
// order, so a row's result does not depend on the other rows or on the threads.
#include "quantized.h"
#include "runtime/dot.h"

#ifndef XT
#define XT 6
#endif
#ifndef XB
#define XB 48
#endif
#ifndef XS
#define XS 4
#endif
#ifndef XA
#define XA 1024
#endif
enum { HEIGHT = XT };  // rows whose integer sums fit in registers
enum { BLOCK_ROWS = XB };  // that share one trip through the weight
enum { PANELS = XS };  // in a task, since memory delivers several runs faster than one

// One group of one row of activations.
typedef struct {
    union {
        int8_t bytes[GROUP];  // beside 4-bit weights
        int16_t shorts[GROUP];  // beside 8-bit weights
    };
    float scale;
    int32_t correction;  // takes the weights' offset out of the sum
} Rounded;

INLINE void round_group(Rounded *restrict to, const float *x, const float *scales, const int bits) {
    const float largest = (1 << (2 * bits - 1)) - 1;
    float scaled[GROUP];
    for (int i = 0; i < GROUP; i++) scaled[i] = x[i] * scales[i];
    float top = largest_size(scaled, GROUP);
    top = top < TINY ? TINY : top;
    float factor = largest / top;
    uint32_t total = 0;
    for (int i = 0; i < GROUP; i++) {
        uint32_t whole = to_whole(scaled[i] * factor);
        if (bits == 4) to->bytes[i] = whole;
        if (bits == 8) to->shorts[i] = whole;
        total += whole;
    }
    to->scale = top / largest;
    to->correction = -offset_of(bits) * total;
}

// to[group][row], for `rows` rows of x.
INLINE void round_rows(Rounded *to, const float *x, long rows, long width, const Quantized *weight,
                       const int bits) {
    for (long row = 0; row < rows; row++) {
        for (long group = 0; group < weight->groups; group++) {
            const float *from = x + row * width + group * GROUP;
            long left = width - group * GROUP;
            float padded[GROUP];
            if (left < GROUP) from = memcpy(memset(padded, 0, sizeof padded), from, left * sizeof *x);
            round_group(to + group * rows + row, from, weight->input_scales + group * GROUP, bits);
        }
    }
}

// Adds what one group gives 2 * LANES outputs, for each of the rows.
INLINE void add_group(float (*sums)[OUTPUTS], const uint32_t *words, const uint16_t *scales,
                      const Rounded *x, const int rows, const int bits) {
    const uint32_t mask = bits == 4 ? 0x0f0f0f0f : 0x00ff00ff;
    const bool corrects_last = bits == 4 && SUMS_BYTES_IN_SHORTS;
    Ints whole[HEIGHT][2];
    UNROLL for (int row = 0; row < rows; row++) {
        whole[row][0] = whole[row][1] = corrects_last ? (Ints){0} : splat_word(&x[row].correction);
    }
    UNROLL for (int step = 0; step < 2 * bits; step++) {
        int word = step / 2, half = step % 2;
        Ints weights[2];
        UNROLL for (int v = 0; v < 2; v++) {
            Words both = (Words)load(words + word * OUTPUTS + v * LANES, LANES);
            weights[v] = bits == 8 && half ? (Ints)((UShorts)both >> 8) : (Ints)(both >> half * bits & mask);
        }
        UNROLL for (int row = 0; row < rows; row++) {
            Ints some = splat_word((const int32_t *)&x[row] + half * bits + word);
            UNROLL for (int v = 0; v < 2; v++) {
                Ints *sum = &whole[row][v];
                *sum = bits == 4 ? dot_bytes(weights[v], some, *sum) : dot_shorts(weights[v], some, *sum);
            }
        }
        __asm__ volatile("" : "+r"(words), "+r"(x));  // there is no register to keep them in
    }
    UNROLL for (int v = 0; v < 2; v++) {
        Floats scale = load_bfloat16(scales + v * LANES);
        UNROLL for (int row = 0; row < rows; row++) {
            Ints total = whole[row][v];
            if (corrects_last) total = byte_totals(total) + splat_word(&x[row].correction);
            float *sum = sums[row] + v * LANES;
            Floats product = __builtin_convertvector(total, Floats) * scale;
            save(sum, scale_add(product, &x[row].scale, load(sum, LANES)), LANES);
        }
    }
}

// sums[row][output] += what one group gives a panel. One copy of `add_group` for each height.
INLINE void add_panel(float (*sums)[OUTPUTS], const uint32_t *words, const uint16_t *scales,
                      const Rounded *x, long rows, const int bits) {
    for (long tiles = cdiv(rows, HEIGHT); tiles; tiles--) {
        long height = rows >= 2 * HEIGHT ? HEIGHT : tiles == 2 ? rows / 2 : rows;
#define ROWS_OF(n)                                                                            \
    case n:                                                                                   \
        _Pragma("GCC unroll 1") for (int i = 0; i < OUTPUTS && n <= HEIGHT; i += 2 * LANES) { \
            add_group((void *)(*sums + i), words + i, scales + i, x, n, bits);                \
        }                                                                                     \
        break;
        switch (height) {
            ROWS_OF(1) ROWS_OF(2) ROWS_OF(3) ROWS_OF(4) ROWS_OF(5) ROWS_OF(6)
            ROWS_OF(7) ROWS_OF(8) ROWS_OF(9) ROWS_OF(10) ROWS_OF(11) ROWS_OF(12)
        }
        sums += height;
        x += height;
        rows -= height;
    }
}

INLINE void multiply_quantized(Worker *worker, const Tensor *out, const Tensor *x,
                               const Quantized *weight, const Tensor *bias, const int bits) {
    long rows = rows_of(x);
    long blocks = cdiv(rows, BLOCK_ROWS);
    long threads = thread_count(worker);
    // A task takes every so-manyth panel, so that the next task continues each of its runs.
    long stride = min(cdiv(weight->panels, PANELS * threads) * threads, weight->panels);
    Rounded *rounded = scratch(worker, min(rows, BLOCK_ROWS) * weight->groups * sizeof *rounded);
    if (!rounded) return;
    _Alignas(CACHE_LINE) float sums[PANELS][BLOCK_ROWS][OUTPUTS];

    long rounded_block = -1;
    FOR_TASKS(task, blocks * stride) {
        long block = task / stride;
        long first = task % stride;
        long panels = cdiv(weight->panels - first, stride);
        long start = rows * block / blocks;
        long count = rows * (block + 1) / blocks - start;
        if (block != rounded_block) {
            round_rows(rounded, row_of(x, start), count, width_of(x), weight, bits);
        }
        rounded_block = block;
        for (long p = 0; p < panels; p++) memset(sums[p], 0, count * sizeof sums[p][0]);
#ifdef XCLAIM
        for (long p = 0; p < panels; p++) for (long row = 0; row < count; row++) {
            claim(row_of(out, start + row) + (first + p * stride) * OUTPUTS);
            claim(row_of(out, start + row) + (first + p * stride) * OUTPUTS + 16);
        }
#endif
        for (long group = 0; group < weight->groups; group++) {
            for (long p = 0; p < panels; p++) {
                long index = (first + p * stride) * weight->groups + group;
                const uint32_t *words = weight->words + index * bits * OUTPUTS;
                const uint16_t *scales = weight->scales + index * OUTPUTS;
                UNROLL for (int i = 0; i < bits * OUTPUTS * sizeof *words; i += CACHE_LINE) {
                    if (XA) __builtin_prefetch((const char *)words + XA + i);
                }
                __builtin_prefetch(scales + 4 * OUTPUTS);
                add_panel(sums[p], words, scales, rounded + group * count, count, bits);
            }
        }
        for (long p = 0; p < panels; p++) {
            for (long i = 0; i < OUTPUTS; i += LANES) {
                long column = (first + p * stride) * OUTPUTS + i;
                long left = width_of(out) - column;
                for (long row = 0; row < count && left > 0; row++) {
                    Floats sum = load(sums[p][row] + i, LANES);
                    if (bias->data) sum += load(row_of(bias, 0) + column, left);
                    save(row_of(out, start + row) + column, sum, left);
                }
            }
        }
    }
}

// tensors: out, x, the weight's three, bias. A task is a block of rows times a few panels.
void quantized_linear(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    Quantized weight = quantized_in(tensors + 2);
    if (weight.bits == 4) multiply_quantized(worker, tensors[0], tensors[1], &weight, tensors[5], 4);
    if (weight.bits == 8) multiply_quantized(worker, tensors[0], tensors[1], &weight, tensors[5], 8);
}

INLINE void look_up(float *to, long width, const Quantized *weight, long id, const int bits) {
    for (long group = 0; group < weight->groups; group++) {
        const uint32_t *words = words_of(weight, id / OUTPUTS, group) + id % OUTPUTS;
        float scale = from_bfloat16(scales_of(weight, id / OUTPUTS, group) + id % OUTPUTS);
        int32_t unsigned_[GROUP];
        _Pragma("GCC unroll 32") for (int i = 0; i < GROUP; i++) {
            unsigned_[i] = words[word_of(i, bits) * OUTPUTS] >> shift_of(i, bits) & ((1 << bits) - 1);
        }
        for (long i = 0, input = group * GROUP; i < GROUP && input < width; i += LANES, input += LANES) {
            Ints whole = (Ints)load(unsigned_ + i, LANES) - offset_of(bits);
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
