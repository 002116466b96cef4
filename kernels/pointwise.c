// The arithmetic and the activation functions that edits use most. See pointwise.py.
#include "runtime/kernel.h"

INLINE Floats polynomial(Floats x, const float *highest_first, int count) {
    Floats sum = splat(highest_first[0]);
    UNROLL for (int i = 1; i < count; i++) sum = multiply_add(sum, x, splat(highest_first[i]));
    return sum;
}

INLINE Floats sigmoid_of(Floats x) {
    Floats root = exp_negative(-0.5f * size_of(x));  // its square reaches the smallest floats
    Floats small = root * root;
    return where(x < 0, small, splat(1)) / (1 + small);
}

INLINE Floats tanh_of(Floats x) {
    const float TAYLOR[] = {62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
    const float NEAR_ZERO = 0.3f;  // where 1 - small would lose digits
    Floats small = exp_negative(-2 * size_of(x));
    Floats far = (1 - small) / (1 + small);
    Floats near = x * polynomial(x * x, TAYLOR, 5);
    return where(size_of(x) < NEAR_ZERO, near, where(x < 0, -far, far));
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
INLINE Floats gelu_of(Floats x) {
    const float B[] = {1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530, 0};
    const float P = 0.2316419;
    Floats density = exp_negative(-0.5f * x * x) * (float)(M_2_SQRTPI * M_SQRT1_2 / 2);
    Floats tail = density * polynomial(1 / (1 + P * size_of(x)), B, 6);
    return x * where(x < 0, tail, 1 - tail);
}

INLINE Floats gelu_tanh_of(Floats x) {
    const float CUBIC = 0.044715;
    return x * sigmoid_of((float)(M_2_SQRTPI * M_SQRT2) * (x + CUBIC * x * x * x));
}

// A row of a tensor that has been expanded to the result's shape. An absent one is a number.
typedef struct {
    const float *row;  // NULL if the whole row is one number
    Floats number;
} Operand;

INLINE Operand operand_at(const Tensor *x, long row, float number) {
    if (!x->data) return (Operand){NULL, splat(number)};
    long outer = row / x->size[2];
    const float *start = floats_at(x, outer / x->size[1], outer % x->size[1], row % x->size[2]);
    return (Operand){x->stride[3] ? start : NULL, splat(*start)};
}

#define POINTWISE(name, result)                                                                  \
    void pointwise_##name(Worker *worker, const Tensor *const *tensors, const double *numbers) { \
        const Tensor *out = tensors[0];                                                          \
        long width = width_of(out);                                                              \
        FOR_TASKS(row, width ? rows_of(out) : 0) {                                               \
            Operand left = operand_at(tensors[1], row, numbers[0]);                              \
            Operand right = operand_at(tensors[2], row, numbers[1]);                             \
            for (long i = 0; i < width; i += LANES) {                                            \
                Floats x = left.row ? load(left.row + i, width - i) : left.number;               \
                Floats y = right.row ? load(right.row + i, width - i) : right.number;            \
                save(row_of(out, row) + i, result, width - i);                                   \
            }                                                                                    \
        }                                                                                        \
    }

POINTWISE(add, x + y)
POINTWISE(subtract, x - y)
POINTWISE(multiply, x * y)
POINTWISE(divide, x / y)
POINTWISE(maximum, where((x > y) | (x != x), x, y))  // either one's NaN comes through
POINTWISE(minimum, where((x < y) | (x != x), x, y))
POINTWISE(sigmoid, sigmoid_of(x))
POINTWISE(silu, x * sigmoid_of(x))
POINTWISE(tanh, tanh_of(x))
POINTWISE(gelu, gelu_of(x))
POINTWISE(gelu_tanh, gelu_tanh_of(x))
