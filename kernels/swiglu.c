// silu(gate) * up. The reference is in swiglu.py.
#include "runtime/kernel.h"

enum { SWIGLU_TASK = 768 };  // floats

void swiglu(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    float *out = tensors[0]->data;
    const float *gates = tensors[1]->data, *ups = tensors[2]->data;
    long count = rows_of(tensors[0]) * width_of(tensors[0]);
    FOR_TASKS(task, cdiv(count, SWIGLU_TASK)) {
        long stop = min((task + 1) * SWIGLU_TASK, count);
        for (long i = task * SWIGLU_TASK; i < stop; i += LANES) {
            Floats gate = load(gates + i, stop - i);
            Ints negative = gate < 0;
            Floats small = exp_negative(where(negative, gate, -gate));  // so nothing overflows
            Floats sigmoid = where(negative, small, splat(1)) / (1 + small);
            save(out + i, gate * sigmoid * load(ups + i, stop - i), stop - i);
        }
    }
}
