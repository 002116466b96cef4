// RMSNorm with the residual add. The reference is in rmsnorm.py. numbers: eps.
#include "runtime/kernel.h"

void rms_norm(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *out = tensors[0], *summed = tensors[1];
    const Tensor *x = tensors[2], *weight = tensors[3], *delta = tensors[4];
    long width = width_of(x);
    FOR_TASKS(row, rows_of(x)) {
        const float *from = row_of(x, row);
        if (delta->data) {
            const float *added = row_of(delta, row);
            float *restrict sum = row_of(summed, row);
            for (long i = 0; i < width; i++) sum[i] = from[i] + added[i];
            from = sum;
        }
        Floats squares = splat(0);
        for (long i = 0; i < width; i += LANES) {
            Floats some = load(from + i, width - i);
            squares = multiply_add(some, some, squares);
        }
        float total = 0;
        for (int lane = 0; lane < LANES; lane++) total += squares[lane];
        float scale = 1 / sqrtf(total / width + (float)numbers[0]);
        const float *gain = row_of(weight, 0);
        float *restrict to = row_of(out, row);
        for (long i = 0; i < width; i++) to[i] = from[i] * scale * gain[i];
    }
}
