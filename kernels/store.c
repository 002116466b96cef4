// The cache write: k, v [B, T, H, D] go to keys, values [B, H, slots, D]. The twin is in store.py.
#include "kernel.h"

void store(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *keys = tensors[0], *values = tensors[1];
    const Tensor *k = tensors[2], *v = tensors[3], *slots = tensors[4];
    long bytes = width_of(k) * sizeof(float);
    FOR_TASKS(task, k->size[0] * k->size[2]) {
        long b = task / k->size[2];
        long head = task % k->size[2];
        for (long t = 0; t < k->size[1]; t++) {
            long slot = integer_at(slots, b, t);
            if (!in_range(worker, slot, keys->size[2])) continue;
            memcpy(floats_at(keys, b, head, slot), floats_at(k, b, t, head), bytes);
            memcpy(floats_at(values, b, head, slot), floats_at(v, b, t, head), bytes);
        }
    }
}
