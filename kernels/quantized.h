// How a quantized weight is stored. quantized_weight.py defines it.
#pragma once
#include "runtime/kernel.h"

enum { GROUP = 32 };  // inputs that share a scale
enum { OUTPUTS = 32 };  // in a panel

typedef struct {
    uint32_t *words;  // [panels, groups, bits, OUTPUTS]
    uint16_t *scales;  // [panels, groups, OUTPUTS], in bfloat16
    const float *input_scales;  // [groups * GROUP]
    long panels, groups, bits;
    long input_bits;  // only a matmul sets it
} Quantized;

INLINE Quantized quantized_in(const Tensor *const *parts) {
    const long *size = parts[0]->size;
    return (Quantized){parts[0]->data, parts[1]->data, parts[2]->data, size[0], size[1], size[2]};
}

INLINE uint32_t *words_of(const Quantized *weight, long panel, long group) {
    return weight->words + (panel * weight->groups + group) * weight->bits * OUTPUTS;
}

INLINE uint16_t *scales_of(const Quantized *weight, long panel, long group) {
    return weight->scales + (panel * weight->groups + group) * OUTPUTS;
}

// Which of a group's words holds an input's integer, and from which bit on.
INLINE int word_of(int input, int bits) { return input % 16 * bits / 16; }
INLINE int shift_of(int input, int bits) { return input * 2 * bits % 32 + input / 16 * bits; }

// An integer is stored plus this, so that it is never negative.
INLINE int offset_of(int bits) { return 1 << (bits - 1); }
