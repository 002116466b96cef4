// Vectors of floats, as wide as the processor's. Only this file and dot.h name an instruction set.
//
// The build forbids the compiler to fuse or reorder arithmetic, so a sum is made exactly as it is
// written. That is what makes a row's result the same in every tile, batch and thread.
#pragma once
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));  // comparisons give 0 or -1
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint64_t Longs __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

// Together with constant arguments, these keep a tile's sums in registers.
#if defined(__OPTIMIZE__)
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline  // a build for debugging would fold no constants, and take far longer
#endif
#if defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long cdiv(long a, long b) { return (a + b - 1) / b; }

// For a thread that waits: it leaves the core to its other hardware thread.
INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// Asks early for a cache line that will be written, since another core may be holding it.
INLINE void claim(const void *line) {
#if defined(__AVX2__)
    __asm__ volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
}

// Adding it to a small float rounds that, and leaves the whole number in the lowest bits.
static const float ROUNDER = 0x1.8p23f;

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats size_of(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// `count` floats, then zeros. A row's last few go through the same arithmetic as the others.
INLINE Floats load(const void *from, long count) {
    Floats x;
    if (count >= LANES) {
        memcpy(&x, from, sizeof x);
        return x;
    }
    float some[LANES] = {0};
    memcpy(some, from, max(count, 0) * sizeof(float));
    memcpy(&x, some, sizeof x);
    return x;
}

INLINE void save(void *to, Floats x, long count) {
    if (count >= LANES) {
        memcpy(to, &x, sizeof x);
        return;
    }
    float some[LANES];
    memcpy(some, &x, sizeof x);
    memcpy(to, some, max(count, 0) * sizeof(float));
}

INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// Beside a NaN it gives b.
INLINE Floats larger(Floats a, Floats b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return where(a > b, a, b);
#endif
}

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    int32_t found = 0;
    for (int lane = 0; lane < LANES; lane++) found |= mask[lane];
    return found;
#endif
}

// Lanes of a, or of b from LANES on. Given constants, this is one instruction.
INLINE Floats shuffle(Floats a, Floats b, Ints from) {
#if defined(__clang__)
    Floats x;
    UNROLL for (int i = 0; i < LANES; i++) x[i] = from[i] < LANES ? a[from[i]] : b[from[i] - LANES];
    return x;
#else
    return __builtin_shuffle(a, b, from);
#endif
}

// Of LANES vectors: first within squares of four by four, and then of those squares.
INLINE void transpose(Floats *x) {
    static const int32_t COUNTING[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Ints lane = (Ints)load(COUNTING, LANES);
    const Ints zipped = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * LANES;
    UNROLL for (int i = 0; i < 2 * LANES; i += 4) {
        Floats *four = x + i % LANES;
        Floats a = four[0], b = four[1], c = four[2], d = four[3];
        four[0] = shuffle(a, c, zipped);
        four[1] = shuffle(a, c, zipped + 2);
        four[2] = shuffle(b, d, zipped);
        four[3] = shuffle(b, d, zipped + 2);
    }
    UNROLL for (int side = 4; side < LANES; side *= 2) {
        const Ints swapped = lane + (((lane & side) != 0) & (LANES - side));
        UNROLL for (int i = 0; i < LANES; i++) {
            if (i & side) continue;
            Floats a = x[i], b = x[i + side];
            x[i] = shuffle(a, b, swapped);
            x[i + side] = shuffle(a, b, swapped + side);
        }
    }
}

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX2__)
    // Given the intrinsic, GCC reorders a tile's sums, and so runs out of registers.
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(__aarch64__)
    return vfmaq_f32(sum, a, b);
#else
    return a * b + sum;
#endif
}

// The same with one number for b. AVX-512 then needs no instruction to load it.
INLINE Floats scale_add(Floats a, const float *b, Floats sum) {
#if defined(__AVX512F__)
    __asm__ volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(*b));
    return sum;
#else
    return multiply_add(a, splat(*b), sum);
#endif
}

// sums += (low, high) * b. One load of b takes three instructions, and two loads take two. Loads
// and instructions are both scarce, so callers take turns.
INLINE void scale_add_both(Floats *sums, Floats low, Floats high, const float *b, int turn) {
    if (LANES == 16 && turn % 2 == 0) {
        sums[0] = scale_add(low, b, sums[0]);
        sums[1] = scale_add(high, b, sums[1]);
    } else {
        Floats loaded = splat(*b);
        sums[0] = multiply_add(low, loaded, sums[0]);
        sums[1] = multiply_add(high, loaded, sums[1]);
    }
}

// A pair of bfloat16s shares a lane. Each is the upper half of the float that it stands for.
INLINE Floats first_of(Words pairs) { return (Floats)(pairs << 16); }
INLINE Floats second_of(Words pairs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // The mask stays in memory. In a register it would leave a full tile none to spare.
    static const uint32_t UPPER[LANES] = {[0 ... LANES - 1] = 0xffff0000};
    __asm__("vpand %1, %0, %0" : "+x"(pairs) : "m"(UPPER));
    return (Floats)pairs;
#else
    return (Floats)(pairs & 0xffff0000);
#endif
}

// One of the four signed bytes in each lane.
INLINE Floats byte_of(Words bytes, int which) {
    return __builtin_convertvector((Ints)(bytes << (24 - 8 * which)) >> 24, Floats);
}

// Intel's matrix unit, AMX. Each of its eight registers holds up to 16 vectors.
enum { MATRIX_ROWS = 16 };
#if defined(__AMX_BF16__)
enum { HAS_MATRICES = true };

// Zeroes all eight. The first six get `rows` rows.
INLINE void start_matrices(int rows) {
    struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {1};
    for (int i = 0; i < 8; i++) shapes.bytes[i] = sizeof(Floats);
    for (int i = 0; i < 8; i++) shapes.rows[i] = i < 6 ? rows : MATRIX_ROWS;
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes) : "memory");
}
INLINE void end_matrices(void) { __asm__ volatile("tilerelease" : : : "memory"); }

// In memory, a matrix is every second vector. These are macros, as a register must be a literal.
#define LOAD_MATRIX(number, from) _tile_loadd(number, from, 2 * sizeof(Floats))
#define SAVE_MATRIX(to, number) _tile_stored(number, to, 2 * sizeof(Floats))
#define MULTIPLY_ADD_MATRICES(sums, x, pairs) _tile_dpbf16ps(sums, x, pairs)

// What rounding to bfloat16 leaves out.
INLINE Floats remainder_of(Floats x) {
    return x - (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(x)) << 16);
}
#else
enum { HAS_MATRICES = false };
INLINE void start_matrices(int rows) { __builtin_trap(); }
INLINE void end_matrices(void) {}
#define LOAD_MATRIX(number, from) (void)(from)
#define SAVE_MATRIX(to, number) (void)(to)
#define MULTIPLY_ADD_MATRICES(sums, x, pairs)
INLINE Floats remainder_of(Floats x) { __builtin_trap(); }
#endif

#if defined(__AVX512BF16__)
enum { HAS_PAIR_PRODUCTS = !HAS_MATRICES };

// 2 * LANES floats, rounded to bfloat16.
INLINE Floats to_pairs(Floats low, Floats high) { return (Floats)_mm512_cvtne2ps_pbh(high, low); }

INLINE Floats multiply_add_pairs(Floats pairs, const float *one_pair, Floats sum) {
    uint32_t bits;
    memcpy(&bits, one_pair, sizeof bits);
    return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)((Words){0} + bits));
}
#else
enum { HAS_PAIR_PRODUCTS = false };
INLINE Floats to_pairs(Floats low, Floats high) { __builtin_trap(); }
INLINE Floats multiply_add_pairs(Floats pairs, const float *one, Floats sum) { __builtin_trap(); }
#endif

INLINE Floats load_float16(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves);
#else
    Words bits = __builtin_convertvector(halves, Words);
    Floats size = (Floats)((bits & 0x7fff) << 13) * 0x1p112f;  // moves the exponent's bias
    Words not_finite = (Words)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
    return (Floats)((Words)size | not_finite | (bits & 0x8000) << 16);
#endif
}

INLINE Floats load_int8(const void *from) {
    int8_t __attribute__((vector_size(LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
#if defined(__AVX512F__)
    Ints whole = (Ints)_mm512_cvtepi8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
    Ints whole = (Ints)_mm256_cvtepi8_epi32((__m128i){(long long)bytes});
#else
    Ints whole = __builtin_convertvector(bytes, Ints);
#endif
    return __builtin_convertvector(whole, Floats);
}

INLINE float from_bfloat16(const void *from) {
    uint16_t half;
    memcpy(&half, from, sizeof half);
    return first_of((Words){half})[0];
}

INLINE Floats load_bfloat16(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
#if defined(__AVX512F__)
    return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif defined(__AVX2__)
    // As in second_of, the pattern stays in memory. A byte of 0x80 gives zero.
    static const uint32_t SPREAD[LANES] = {
        0x01008080, 0x03028080, 0x05048080, 0x07068080,
        0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080,
    };
    Floats twice = (Floats)_mm256_broadcastsi128_si256((__m128i)halves);
    __asm__("vpshufb %1, %0, %0" : "+x"(twice) : "m"(SPREAD));
    return twice;
#else
    return (Floats)(__builtin_convertvector(halves, Words) << 16);
#endif
}

// Both round to the nearest, and a tie to even, as PyTorch does.
INLINE Halves to_bfloat16(Floats x) {
    Words rounded = (Words)x + 0x7fff + ((Words)x >> 16 & 1);
    return __builtin_convertvector((Words)where(x == x, (Floats)rounded, splat(NAN)) >> 16, Halves);
}

INLINE Halves to_float16(Floats x) {
    const float LEAST_NORMAL = 0x1p-14f, OVERFLOWED = 0x1p16f;
    Floats size = size_of(x);
    size = where(size < OVERFLOWED, size, splat(OVERFLOWED));
    Floats power = (Floats)((Words)size & 0x7f800000);
    Floats rounder = where(power < LEAST_NORMAL, splat(LEAST_NORMAL), power) * 0x1p13f;
    Floats rebiased = (size + rounder - rounder) * 0x1p-112f;  // the sum drops 13 bits
    Words bits = (Words)rebiased >> 13 | ((Words)x >> 16 & 0x8000) | ((Words)(x != x) & 0x200);
    return __builtin_convertvector(bits, Halves);
}

// e^x for x <= 0, as 2^n e^rest, to float32's precision. It gives 0 long before the result would
// be denormal, which is slow, and it lets NaN through.
INLINE Floats exp_negative(Floats x) {
    const float LN2_HEAD = 0x1.62e4p-1f;  // so short that n times it is exact
    const float LN2_TAIL = M_LN2 - 0x1.62e4p-1;
    const float TAYLOR[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    const float NEGLIGIBLE = -60;
    Floats shifted = multiply_add(x, splat(M_LOG2E), splat(ROUNDER));
    Floats n = shifted - ROUNDER;
    Floats rest = multiply_add(n, splat(-LN2_HEAD), x);
    rest = multiply_add(n, splat(-LN2_TAIL), rest);
    Floats series = splat(1 / 5040.f);
    UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(TAYLOR[i]));
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return where(x < NEGLIGIBLE, splat(0), series * power);
}
