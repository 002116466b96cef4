// Dot products of small integers, within each 32-bit lane of a vector. They are exact, so every
// instruction set gives the same sums.
//
// A lane holds four bytes or two shorts. Weights are unsigned, and activations are signed.
#pragma once
#include "vector.h"

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UShorts __attribute__((vector_size(4 * LANES)));

// Without a four-way dot product, `dot_bytes` takes only 4-bit weights. Its sums then stay in two
// shorts a lane, which saves an instruction. Each short holds 16 products.
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
enum { HAS_BYTE_PRODUCTS = true };
#else
enum { HAS_BYTE_PRODUCTS = false };
#endif

// Arm's takes signed weights, so a weight of a whole byte must lose its offset first.
#if defined(__ARM_FEATURE_DOTPROD)
enum { SIGN_FLIP = 0x80 };
#else
enum { SIGN_FLIP = 0 };
#endif

// The same word in every lane.
INLINE Ints splat_word(const void *from) {
    float word;  // a float's broadcast is only a load, where an integer's can take an ALU too
    memcpy(&word, from, sizeof word);
    Floats x = splat(word);
#if defined(__AVX2__)
    __asm__("" : "+v"(x));
#endif
    return (Ints)x;
}

INLINE Ints first_short(Ints x) { return (Ints)((Words)x << 16) >> 16; }

// Keeps the compiler from regrouping a tile's sums, for which it would need more registers.
INLINE Ints in_order(Ints sums) {
#if defined(__AVX2__)
    __asm__ volatile("" : "+v"(sums));
#endif
    return sums;
}

INLINE Ints dot_shorts(Ints weights, Ints x, Ints sums) {
#if defined(__AVX512VNNI__)
    sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
#elif defined(__AVX512F__)
    sums += (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)x);
#elif defined(__AVX2__)
    sums += (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)x);
#else
    sums += first_short(weights) * first_short(x) + (weights >> 16) * (x >> 16);
#endif
    return in_order(sums);
}

// The result goes through `byte_totals`.
INLINE Ints dot_bytes(Ints weights, Ints x, Ints sums) {
#if defined(__AVX512VNNI__)
    return in_order((Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x));
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
#else
#if defined(__AVX512F__)
    Shorts products = (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
#elif defined(__AVX2__)
    Shorts products = (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
#else
    Shorts products = ((Shorts)weights & 0xff) * ((Shorts)((Words)x << 8) >> 8);
    products += ((Shorts)weights >> 8) * ((Shorts)x >> 8);
#endif
    return in_order((Ints)((Shorts)sums + products));
#endif
}

INLINE Ints byte_totals(Ints sums) {
    const Ints ones = (Ints){0} + 0x10001;
    return HAS_BYTE_PRODUCTS ? sums : dot_shorts(ones, sums, (Ints){0});
}
