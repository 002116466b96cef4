// Masked lookahead attention. The twin is in attention.py, and mask.py explains the mask.
//
// A task is a few (query, head) pairs of one K/V head, which share the reading of it. Each pair
// adds its keys one by one, oldest first, and a hidden key adds exactly zero. So a row gets the
// same sums wherever its ancestors are: in the prefix, or anywhere in the tree.
#include "kernel.h"

enum { PAIRS = 2 * LANES };  // in a task, at most
enum { SUMS = 8 };  // vectors that are added to in turn, which keeps the multipliers busy
enum { KEYS_AHEAD = 16 };  // memory is asked for keys this far ahead
enum { VALUES_AT_HAND = 32 };  // so many stay in the nearest cache while all pairs use them
enum { LINE_FLOATS = CACHE_LINE / sizeof(float) };

typedef Floats ByPair[PAIRS / LANES];  // one number for each pair

typedef struct {
    const Tensor *lengths, *positions, *enter, *leave, *query_positions, *query_enter, *only;
    int32_t nodiag, reach, sink, pinned, ring_size;
} Mask;

typedef struct {
    long offset;  // of the key and of its value, in floats
    int32_t position, enter, leave;
    bool seen_by_all;
} Key;

typedef struct {
    long sequence;
    long size;  // of a head
    int pairs;
    int vectors;  // that the pairs fill
    long query[PAIRS], head[PAIRS];
    Ints position[PAIRS / LANES], enter[PAIRS / LANES];
    const float *keys, *values;
    Key *list;  // it runs on past `count` with some valid key, so that loops need no ragged end
    long count;
} Task;

INLINE Ints sees(const Mask *mask, const Task *task, int vector, Key key) {
    Ints here = task->position[vector];
    Ints visible = (key.enter <= task->enter[vector]) & (task->enter[vector] < key.leave);
    if (mask->nodiag) visible &= key.position < here;
    if (key.position >= mask->sink) visible &= here - key.position <= mask->reach;
    return visible;
}

INLINE long slot_of(const Mask *mask, long index) {
    if (index < mask->ring_size) return index;
    long wrapping = mask->ring_size - mask->pinned;
    return wrapping > 0 ? mask->pinned + (index - mask->pinned) % wrapping : 0;
}

// The sinks, the prefix within reach, and the staged rows that any pair sees.
static void list_keys(Task *task, const Mask *mask, long length, long stride) {
    long staged = width_of(mask->enter);
    long oldest = max(length - mask->reach, 0);
    Key *next = task->list;
    for (long index = 0; index < length; index++) {
        if (index == mask->sink) index = max(index, oldest);
        if (index == length) break;
        bool seen_by_all = index >= length + staged - mask->reach;
        *next++ = (Key){slot_of(mask, index) * stride, index, 0, INT32_MAX, seen_by_all};
    }
    for (long row = 0; row < staged; row++) {
        Key key = {
            .offset = slot_of(mask, length + row) * stride,
            .position = integer_at(mask->positions, task->sequence, row),
            .enter = integer_at(mask->enter, task->sequence, row),
            .leave = integer_at(mask->leave, task->sequence, row),
        };
        if (any(sees(mask, task, 0, key) | sees(mask, task, 1, key))) *next++ = key;
    }
    task->count = next - task->list;
    memset(next, 0, (SUMS + KEYS_AHEAD) * sizeof *next);
}

// to[d][pair] = that pair's q[d], scaled.
static void transpose(ByPair *to, const Task *task, const Tensor *q) {
    float scale = 1 / sqrt(task->size);
    memset(to, 0, task->size * sizeof *to);
    for (int pair = 0; pair < task->pairs; pair++) {
        const float *from = floats_at(q, task->sequence, task->query[pair], task->head[pair]);
        for (long d = 0; d < task->size; d++) ((float *)to[d])[pair] = scale * from[d];
    }
}

// Scores the first SUMS / vectors keys of `list`, and asks memory for what comes next.
INLINE void score(ByPair *scores, const Task *task, const ByPair *q, const Key *list, int vectors) {
    const int count = SUMS / vectors;
    const float *keys[SUMS];
    Floats sums[SUMS];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = splat(0);
    UNROLL for (int j = 0; j < count; j++) keys[j] = task->keys + list[j].offset;
    for (long line = 0; line < task->size; line += LINE_FLOATS) {
        UNROLL for (int j = 0; j < count; j++) {
            __builtin_prefetch(task->keys + list[j + KEYS_AHEAD].offset + line);
            __builtin_prefetch(task->values + list[j].offset + line, 0, 2);
        }
        long stop = min(line + LINE_FLOATS, task->size);
        for (long d = line; d < stop; d++) {
            Floats low = q[d][0];
            Floats high = q[d][vectors - 1];
            UNROLL for (int j = 0; j < count; j++) {
                if (vectors == 1) sums[j] = scale_add(low, keys[j] + d, sums[j]);
                if (vectors == 2) scale_add_both(sums + 2 * j, low, high, keys[j] + d, 1);
            }
        }
    }
    UNROLL for (int i = 0; i < SUMS; i++) scores[i / vectors][i % vectors] = sums[i];
}

static void score_all(ByPair *scores, const Task *task, const ByPair *q, const Key *list,
                      long count) {
    if (task->vectors == 1) {
        for (long j = 0; j < count; j += SUMS) score(scores + j, task, q, list + j, 1);
    } else {
        for (long j = 0; j < count; j += SUMS / 2) score(scores + j, task, q, list + j, 2);
    }
}

// Turns one vector of pairs' scores into weights, and returns their totals.
static Floats softmax(ByPair *scores, const Task *task, const Mask *mask, int vector) {
    Floats peak = splat(-FLT_MAX);  // finite, so that a row which sees nothing makes no NaN
    for (long j = 0; j < task->count; j++) {
        Floats *score = &scores[j][vector];
        if (!task->list[j].seen_by_all) {
            *score = where(sees(mask, task, vector, task->list[j]), *score, splat(-INFINITY));
        }
        peak = where(*score > peak, *score, peak);
    }
    Floats total = splat(0);
    for (long j = 0; j < task->count; j++) {
        scores[j][vector] = exp_negative(scores[j][vector] - peak);
        total += scores[j][vector];
    }
    return where(total == 0, splat(1), total);
}

// Adds some keys' weighted values, for SUMS / 2 pairs and `width` features from `feature` on.
INLINE void add_values(Floats *mixed, const Task *task, const float *weights, const Key *list,
                       long count, long feature, long width) {
    Floats sums[SUMS];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = mixed[i];
    const float *values = task->values + feature;
    for (long j = 0; j < count; j++) {
        Floats low = load(values + list[j].offset, width);
        Floats high = width > LANES ? load(values + list[j].offset + LANES, width - LANES) : low;
        UNROLL for (int pair = 0; pair < SUMS / 2; pair++) {
            scale_add_both(sums + 2 * pair, low, high, weights + j * PAIRS + pair, pair);
        }
    }
    UNROLL for (int i = 0; i < SUMS; i++) mixed[i] = sums[i];
}

// mixed is [strips of 2 * LANES features, PAIRS, 2].
static void mix(Floats *mixed, const Task *task, const ByPair *weights) {
    memset(mixed, 0, cdiv(task->size, 2 * LANES) * PAIRS * 2 * sizeof *mixed);
    for (long j = 0; j < task->count; j += VALUES_AT_HAND) {
        const Key *list = task->list + j;
        long count = min(task->count - j, VALUES_AT_HAND);
        for (long d = 0; d < task->size; d += 2 * LANES) {
            for (int pair = 0; pair < task->pairs; pair += SUMS / 2) {
                Floats *sums = mixed + d / LANES * PAIRS + 2 * pair;
                const float *theirs = (const float *)weights[j] + pair;
                long left = task->size - d;
                if (left >= 2 * LANES) {
                    add_values(sums, task, theirs, list, count, d, 2 * LANES);
                } else {
                    add_values(sums, task, theirs, list, count, d, left);
                }
            }
        }
    }
}

static void attend(Worker *worker, Task *task, const Mask *mask, const Tensor *const *tensors) {
    const Tensor *out = tensors[0], *q = tensors[1], *q_sink = tensors[2], *keys = tensors[3];
    long length = max(integer_at(mask->lengths, task->sequence, 0), 0);
    long prefix = min(length, (long)mask->sink + mask->reach);
    long room = prefix + width_of(mask->enter) + SUMS + KEYS_AHEAD;  // in keys
    long padded_size = cdiv(task->size, 2 * LANES) * 2 * LANES;
    ByPair *features = scratch(worker, (padded_size + room) * sizeof(ByPair) + room * sizeof(Key));
    if (!features) return;
    ByPair *scores = features + padded_size;
    task->list = (Key *)(scores + room);
    list_keys(task, mask, length, keys->stride[2]);

    transpose(features, task, q);
    score_all(scores, task, features, task->list, task->count);
    if (q_sink->data) transpose(features, task, q_sink);
    for (long j = 0; q_sink->data && j < task->count; j++) {
        if (task->list[j].position >= mask->sink) continue;
        ByPair from_near[SUMS];
        score_all(from_near, task, features, task->list + j, 1);
        memcpy(scores[j], from_near[0], task->vectors * sizeof(Floats));
    }

    ByPair totals;
    for (int i = 0; i < task->vectors; i++) totals[i] = softmax(scores, task, mask, i);
    Floats *mixed = *features;  // the queries are done with
    mix(mixed, task, scores);
    for (int pair = 0; pair < task->pairs; pair++) {
        float *to = floats_at(out, task->sequence, task->query[pair], task->head[pair]);
        for (long i = 0; i * LANES < task->size; i++) {
            Floats sum = mixed[(i / 2 * PAIRS + pair) * 2 + i % 2];
            save(to + i * LANES, sum / ((float *)totals)[pair], task->size - i * LANES);
        }
    }
}

// tensors: out, q, q_sink [B, Q, H, D]; keys, values [B, KV heads, slots, D]; the mask's.
// numbers: nodiag, reach, sink, pinned.
void tree_attention(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *q = tensors[1], *keys = tensors[3], *values = tensors[4];
    Mask mask = {
        tensors[5], tensors[6], tensors[7], tensors[8], tensors[9], tensors[10], tensors[11],
        numbers[0], numbers[1], numbers[2], numbers[3], keys->size[2],
    };
    long kv_heads = keys->size[1];
    long group = q->size[2] / kv_heads;
    long pairs = group * (mask.only->data ? width_of(mask.only) : q->size[1]);
    long tiles = cdiv(pairs, PAIRS);

    FOR_TASKS(number, q->size[0] * kv_heads * tiles) {
        long b = number / tiles / kv_heads;
        long kv_head = number / tiles % kv_heads;
        long first = number % tiles * PAIRS;
        Task task = {.sequence = b, .size = width_of(q), .pairs = min(pairs - first, PAIRS)};
        task.vectors = cdiv(task.pairs, LANES);
        task.keys = floats_at(keys, b, kv_head, 0);
        task.values = floats_at(values, b, kv_head, 0);
        for (int pair = 0; pair < task.pairs; pair++) {
            long query = (first + pair) / group;
            if (mask.only->data) query = integer_at(mask.only, b, query);
            if (!in_range(worker, query, q->size[1])) return;
            task.query[pair] = query;
            task.head[pair] = kv_head * group + (first + pair) % group;
            task.position[pair / LANES][pair % LANES] = integer_at(mask.query_positions, b, query);
            task.enter[pair / LANES][pair % LANES] = integer_at(mask.query_enter, b, query);
        }
        attend(worker, &task, &mask, tensors);
    }
}
