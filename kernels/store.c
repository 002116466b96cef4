// The cache write. The reference implementation is in store.py.
#include "runtime/kernel.h"

// The integers, and then their scale.
static void store_int8(char *restrict to, const float *restrict from, long size) {
    float scale = largest_size(from, size) * (float)(1 / 127.);
    save_as(BFLOAT16, to + size, splat(scale < TINY ? TINY : scale), 1);
    scale = from_bfloat16(to + size);
    for (long d = 0; d < size; d++) to[d] = to_whole(from[d] / scale);
}

static void store_head(long dtype, char *to, const float *from, long size) {
    if (dtype == INT8) return store_int8(to, from, size);
    for (long d = 0; d < size; d += LANES) {
        save_as(dtype, to + d * bytes_of(dtype), load(from + d, size - d), size - d);
    }
}

// tensors: keys, values [slots, H, cells, D]; k, v [B, T, H, D]; slots [B, 1]; cells [B, T].
void store(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *keys = tensors[0], *values = tensors[1];
    const Tensor *k = tensors[2], *v = tensors[3], *slots = tensors[4], *cells = tensors[5];
    long dtype = keys->dtype, size = width_of(k);
    FOR_TASKS(task, k->size[0] * k->size[2]) {
        long b = task / k->size[2];
        long head = task % k->size[2];
        long slot = integer_at(slots, b, 0);
        if (!in_range(worker, slot, keys->size[0])) continue;
        for (long t = 0; t < k->size[1]; t++) {
            long cell = integer_at(cells, b, t);
            if (!in_range(worker, cell, keys->size[2])) continue;
            store_head(dtype, bytes_at(keys, slot, head, cell), floats_at(k, b, t, head), size);
            store_head(dtype, bytes_at(values, slot, head, cell), floats_at(v, b, t, head), size);
        }
    }
}
