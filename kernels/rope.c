// RoPE of x [B, T, H, D], by cos_sin [B or 1, T, 2, D]. The reference is in rope.py.
#include "runtime/kernel.h"

void rope(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *out = tensors[0], *x = tensors[1], *cos_sin = tensors[2];
    long size = width_of(x);
    long half = size / 2;
    FOR_TASKS(row, x->size[0] * x->size[1]) {
        long b = row / x->size[1];
        long t = row % x->size[1];
        const float *cos = floats_at(cos_sin, b % cos_sin->size[0], t, 0);
        const float *sin = floats_at(cos_sin, b % cos_sin->size[0], t, 1);
        for (long head = 0; head < x->size[2]; head++) {
            const float *from = floats_at(x, b, t, head);
            float *restrict to = floats_at(out, b, t, head);
            for (long i = 0; i < half; i++) to[i] = from[i] * cos[i] + from[i + half] * sin[i];
            for (long i = half; i < size; i++) to[i] = from[i] * cos[i] + from[i - half] * sin[i];
        }
    }
}
