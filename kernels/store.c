// The cache write. The reference implementation is in store.py.
#include "runtime/kernel.h"

static void store_head(const Tensor *cache, char *to, const float *from) {
    for (long d = 0; d < width_of(cache); d += LANES) {
        long left = width_of(cache) - d;
        save_as(cache->dtype, to + d * bytes_of(cache->dtype), load(from + d, left), left);
    }
}

// tensors: keys, values [slots, H, cells, D]; k, v [B, T, H, D]; slots [B, 1]; cells [B, T].
void store(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *keys = tensors[0], *values = tensors[1];
    const Tensor *k = tensors[2], *v = tensors[3], *slots = tensors[4], *cells = tensors[5];
    FOR_TASKS(task, k->size[0] * k->size[2]) {
        long b = task / k->size[2];
        long head = task % k->size[2];
        long slot = integer_at(slots, b, 0);
        if (!in_range(worker, slot, keys->size[0])) continue;
        for (long t = 0; t < k->size[1]; t++) {
            long cell = integer_at(cells, b, t);
            if (!in_range(worker, cell, keys->size[2])) continue;
            store_head(keys, bytes_at(keys, slot, head, cell), floats_at(k, b, t, head));
            store_head(values, bytes_at(values, slot, head, cell), floats_at(v, b, t, head));
        }
    }
}
