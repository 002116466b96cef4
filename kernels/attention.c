// Masked lookahead attention. The twin is in attention.py, and mask.py explains the mask.
//
// A task is LANES (query, head) pairs of one K/V head, a pair to a lane. A lane adds its keys one
// by one, oldest first, and a hidden key adds exactly zero. So a row gets the same sums wherever
// its ancestors are: in the prefix, or anywhere in the tree.
#include "kernel.h"

enum { SUMS = 8 };  // made at once: scores of this many keys, or this many features of the output
enum { KEYS_AT_HAND = 32 };  // their values stay in the nearest cache while the features go round
enum { KEYS_AHEAD = 16 };  // memory is asked for keys this far ahead

typedef struct {
    const Tensor *lengths, *positions, *enter, *leave, *query_positions, *query_enter, *only;
    long nodiag, reach, sink, pinned, ring_size;
} Mask;

typedef struct {
    long offset;  // of its key and of its value, in floats
    int32_t position, enter, leave;
} Key;

typedef struct {
    int count;
    long query[LANES], head[LANES];
    Ints position, enter;
} Lanes;

INLINE Ints sees(const Mask *mask, const Lanes *lanes, Key key) {
    Ints visible = (key.enter <= lanes->enter) & (lanes->enter < key.leave);
    if (mask->nodiag) visible &= key.position < lanes->position;
    if (key.position >= mask->sink) visible &= lanes->position - key.position <= (int32_t)mask->reach;
    return visible;
}

// The sinks, the prefix within reach, and the staged rows that a lane sees. Returns how many.
static long list_keys(Key *list, const Mask *mask, const Lanes *lanes, long b, long stride) {
    long length = integer_at(mask->lengths, b, 0);
    long oldest = max(length - mask->reach, 0);
    long count = 0;
    for (long index = 0; index < length + width_of(mask->enter); index++) {
        if (index >= mask->sink && index < oldest) index = oldest;
        Key key = {.position = index, .leave = INT32_MAX};
        if (index >= length) {
            key.position = integer_at(mask->positions, b, index - length);
            key.enter = integer_at(mask->enter, b, index - length);
            key.leave = integer_at(mask->leave, b, index - length);
            if (!any(sees(mask, lanes, key))) continue;
        }
        long slot = index;
        if (slot >= mask->ring_size) {
            slot = mask->pinned + (index - mask->pinned) % max(mask->ring_size - mask->pinned, 1);
        }
        key.offset = min(slot, mask->ring_size - 1) * stride;
        list[count++] = key;
    }
    return count;
}

// to[d][lane] = scale * that lane's q[d].
static void transpose(Floats *to, const Tensor *q, long b, const Lanes *lanes) {
    float scale = 1 / sqrt(width_of(q));
    memset(to, 0, width_of(q) * sizeof *to);
    for (int lane = 0; lane < lanes->count; lane++) {
        const float *from = floats_at(q, b, lanes->query[lane], lanes->head[lane]);
        for (long d = 0; d < width_of(q); d++) to[d][lane] = scale * from[d];
    }
}

// Writes whole groups of SUMS scores. The list goes on past its end, with any valid keys.
static void score(Floats *scores, const Floats *q, const float *keys, const float *values,
                  const Key *list, long count, long size) {
    for (long j = 0; j < count; j += SUMS) {
        Floats sums[SUMS];
        const float *key[SUMS];
        UNROLL for (int i = 0; i < SUMS; i++) {
            sums[i] = splat(0);
            key[i] = keys + list[j + i].offset;
            for (long d = 0; d < size; d += 16) {
                __builtin_prefetch(keys + list[j + i + KEYS_AHEAD].offset + d);
                __builtin_prefetch(values + list[j + i].offset + d, 0, 2);
            }
        }
        for (long d = 0; d < size; d++) {
            UNROLL for (int i = 0; i < SUMS; i++) sums[i] = multiply_add(q[d], splat(key[i][d]), sums[i]);
        }
        UNROLL for (int i = 0; i < SUMS; i++) scores[j + i] = sums[i];
    }
}

// Turns scores into weights, and returns their totals.
static Floats softmax(Floats *scores, const Mask *mask, const Lanes *lanes, const Key *list, long count) {
    Floats peak = splat(-FLT_MAX);  // finite, so that a row which sees nothing makes no NaN
    for (long j = 0; j < count; j++) {
        scores[j] = where(sees(mask, lanes, list[j]), scores[j], splat(-INFINITY));
        peak = where(scores[j] > peak, scores[j], peak);
    }
    Floats total = splat(0);
    for (long j = 0; j < count; j++) {
        scores[j] = exp_negative(scores[j] - peak);
        total += scores[j];
    }
    return where(total == 0, splat(1), total);
}

INLINE void add_values(Floats *out, const Floats *weights, const float *values, const Key *list,
                       long count, const int features) {
    Floats sums[SUMS];
    UNROLL for (int d = 0; d < features; d++) sums[d] = out[d];
    for (long j = 0; j < count; j++) {
        const float *value = values + list[j].offset;
        UNROLL for (int d = 0; d < features; d++) sums[d] = multiply_add(weights[j], splat(value[d]), sums[d]);
    }
    UNROLL for (int d = 0; d < features; d++) out[d] = sums[d];
}

static void mix(Floats *out, const Floats *weights, const float *values, const Key *list, long count, long size) {
    memset(out, 0, size * sizeof *out);
    for (long j = 0; j < count; j += KEYS_AT_HAND) {
        long some = min(count - j, KEYS_AT_HAND);
        long d = 0;
        for (; d + SUMS <= size; d += SUMS) add_values(out + d, weights + j, values + d, list + j, some, SUMS);
        for (; d < size; d++) add_values(out + d, weights + j, values + d, list + j, some, 1);
    }
}

// q, out [B, Q, H, D]; keys, values [B, KV heads, slots, D]. numbers: nodiag, reach, sink, pinned.
void tree_attention(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *out = tensors[0], *q = tensors[1], *q_sink = tensors[2];
    const Tensor *all_keys = tensors[3], *all_values = tensors[4];
    Mask mask = {tensors[5], tensors[6], tensors[7], tensors[8], tensors[9], tensors[10], tensors[11],
                 numbers[0], numbers[1], numbers[2], numbers[3], all_keys->size[2]};
    long size = width_of(q);
    long kv_heads = all_keys->size[1];
    long group = q->size[2] / kv_heads;
    long pairs = group * (mask.only->data ? width_of(mask.only) : q->size[1]);
    long tiles = cdiv(pairs, LANES);

    FOR_TASKS(task, q->size[0] * kv_heads * tiles) {
        long b = task / tiles / kv_heads;
        long kv_head = task / tiles % kv_heads;
        long first = task % tiles * LANES;
        Lanes lanes = {.count = min(pairs - first, LANES)};
        for (int lane = 0; lane < lanes.count; lane++) {
            long query = (first + lane) / group;
            if (mask.only->data) query = integer_at(mask.only, b, query);
            lanes.query[lane] = in_range(worker, query, q->size[1]) ? query : 0;
            lanes.head[lane] = kv_head * group + (first + lane) % group;
            lanes.position[lane] = integer_at(mask.query_positions, b, lanes.query[lane]);
            lanes.enter[lane] = integer_at(mask.query_enter, b, lanes.query[lane]);
        }

        long prefix = min(max(integer_at(mask.lengths, b, 0), 0), mask.sink + mask.reach);
        long room = prefix + width_of(mask.enter) + SUMS + KEYS_AHEAD;
        Floats *features = scratch(worker, (size + room) * sizeof(Floats) + room * sizeof(Key));
        if (!features) return;
        Floats *scores = features + size;
        Key *list = (Key *)(scores + room);
        long count = list_keys(list, &mask, &lanes, b, all_keys->stride[2]);
        memset(list + count, 0, (SUMS + KEYS_AHEAD) * sizeof *list);
        const float *keys = floats_at(all_keys, b, kv_head, 0);
        const float *values = floats_at(all_values, b, kv_head, 0);

        transpose(features, q, b, &lanes);
        score(scores, features, keys, values, list, count, size);
        if (q_sink->data) {
            transpose(features, q_sink, b, &lanes);
            for (long j = 0; j < count; j++) {
                if (list[j].position >= mask.sink) continue;
                Floats from_near[SUMS];
                score(from_near, features, keys, values, list + j, 1, size);
                scores[j] = from_near[0];
            }
        }
        Floats total = softmax(scores, &mask, &lanes, list, count);
        mix(features, scores, values, list, count, size);
        for (long d = 0; d < size; d++) features[d] /= total;
        for (int lane = 0; lane < lanes.count; lane++) {
            float *to = floats_at(out, b, lanes.query[lane], lanes.head[lane]);
            for (long d = 0; d < size; d++) to[d] = features[d][lane];
        }
    }
}
