// Masked lookahead attention. Its reference is in attention.py, and mask.py explains the mask.
//
// A task is a few (query, head) pairs of one K/V head, which share the reading of it. A vector's
// lanes are keys when scoring, and features when mixing values, so even one pair fills them. Each
// pair adds its keys one by one, oldest first, and a hidden key adds exactly zero. So a node gets
// the same sums wherever its ancestors are: in the prefix, or anywhere in the tree.
#include "runtime/kernel.h"

enum { PAIRS = 24 };  // in a task, at most
enum { FEW_PAIRS = 6, FEW_TASKS = 5 };  // in a task, and for a thread
enum { WIDE = 4 };  // vectors of sums for each pair
enum { TALL = REGISTERS * 3 / 16 };  // pairs whose sums fit in registers
enum { KEYS = WIDE * LANES };  // that are at hand at once

typedef struct {
    const Tensor *lengths, *positions, *enter, *leave, *query_positions, *query_enter, *only;
    int32_t nodiag, reach, sink, pinned, ring_size;
} Mask;

// Past the last key come hidden ones, so that loops need no ragged end.
typedef struct {
    int32_t *cell, *position, *enter, *leave;
    long count;
    long open;  // every pair sees the first so many
} Keys;

typedef struct {
    long sequence;
    long size;  // of a head
    long pairs;
    long query[PAIRS], head[PAIRS];
    int32_t position[PAIRS], enter[PAIRS];
    const char *keys, *values;
    const char *next_keys;  // the next task's, most likely
    long dtype;
    long stride;  // bytes from cell to cell
    Keys list;
} Task;

INLINE int32_t cell_of(const Mask *mask, long index) {
    if (index < mask->ring_size) return index;
    long wrapping = mask->ring_size - mask->pinned;
    return wrapping > 0 ? mask->pinned + (index - mask->pinned) % wrapping : 0;
}

// Tokens of the prefix, which is everyone's ancestor.
static void list_prefix(Keys *list, const Mask *mask, int32_t start, int32_t stop) {
    long count = max(stop - start, 0);
    int32_t *restrict position = list->position + list->count;
    int32_t *restrict cell = list->cell + list->count;
    int32_t *restrict leave = list->leave + list->count;
    for (int32_t j = 0; j < count; j++) {
        position[j] = cell[j] = start + j;
        leave[j] = INT32_MAX;
    }
    for (long j = max(mask->ring_size - start, 0); j < count; j++) cell[j] = cell_of(mask, cell[j]);
    list->count += count;
}

// The sinks, the prefix within reach, and the staged nodes that a pair may see.
static void list_keys(Task *task, const Mask *mask, long length) {
    Keys *list = &task->list;
    long sinks = min(mask->sink, length);
    list_prefix(list, mask, 0, sinks);
    list_prefix(list, mask, max(length - mask->reach, sinks), length);
    list->open = length + width_of(mask->enter) <= mask->reach ? length : 0;
    long first = INT32_MAX, last = 0;
    for (long pair = 0; pair < task->pairs; pair++) {
        first = min(first, task->enter[pair]);
        last = max(last, task->enter[pair]);
    }
    for (long node = 0; node < width_of(mask->enter); node++) {
        long enter = integer_at(mask->enter, task->sequence, node);
        long leave = integer_at(mask->leave, task->sequence, node);
        if (last < enter || leave <= first) continue;
        list->cell[list->count] = cell_of(mask, length + node);
        list->position[list->count] = integer_at(mask->positions, task->sequence, node);
        list->enter[list->count] = enter;
        list->leave[list->count++] = leave;
    }
}

INLINE Ints ints_at(const int32_t *from) { return (Ints)load(from, LANES); }

// Which of the keys from j on this pair sees.
INLINE Ints sees(const Task *task, const Mask *mask, long pair, long j) {
    Ints position = ints_at(task->list.position + j);
    Ints distance = task->position[pair] - position;
    Ints visible = ints_at(task->list.enter + j) <= task->enter[pair];
    visible &= task->enter[pair] < ints_at(task->list.leave + j);
    if (mask->nodiag) visible &= distance > 0;
    return visible & ((distance <= mask->reach) | (position < mask->sink));
}

// Of an int8 cache: the scales of LANES keys or values.
INLINE Floats scales_at(const char *head, const int32_t *cell, const Task *task) {
    uint16_t scales[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
        memcpy(scales + i, head + cell[i] * task->stride + task->size, sizeof *scales);
    }
    return load_bfloat16(scales);
}

// Bfloat16s are transposed in twos and bytes in fours, which saves work.
INLINE int in_a_lane(long dtype) { return dtype == INT8 ? 4 : dtype == BFLOAT16 ? 2 : 1; }

// tile[d][key], for LANES keys and the `count` features from d on: a vector's worth, at most.
INLINE void transpose_keys(float (*tile)[KEYS], const char **keys, Floats scales, long d,
                           long count, long dtype) {
    const int together = in_a_lane(dtype);
    Floats square[LANES];
    UNROLL for (int key = 0; key < LANES; key++) {
        const char *from = keys[key] + d * bytes_of(dtype);
        square[key] = load_as(together > 1 ? FLOAT32 : dtype, from, cdiv(count, together));
    }
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++) {
        UNROLL for (int part = 0; part < together; part++) {
            Floats x = square[i];
            if (dtype == BFLOAT16) x = part ? second_of((Words)x) : first_of((Words)x);
            if (dtype == INT8) x = byte_of((Words)x, part) * scales;
            save(tile[d + together * i + part], x, LANES);
        }
    }
}

// tile[d][key] for the keys from `first` on.
INLINE void fill_tile(float (*tile)[KEYS], const Task *task, long first, const long dtype) {
    const long step = in_a_lane(dtype) * LANES;
    for (long j = 0; j < KEYS; j += LANES) {
        const int32_t *cell = task->list.cell + first + j;
        const char *keys[LANES];
        UNROLL for (int key = 0; key < LANES; key++) {
            keys[key] = task->keys + cell[key] * task->stride;
        }
        Floats scales = dtype == INT8 ? scales_at(task->keys, cell, task) : splat(1);
        float (*columns)[KEYS] = (void *)(*tile + j);
        long d = 0;
        for (; d + step <= task->size; d += step) {
            transpose_keys(columns, keys, scales, d, step, dtype);
        }
        if (d < task->size) transpose_keys(columns, keys, scales, d, task->size - d, dtype);
    }
}

// sums[pair] += factors[pair][i] * row i, for each i in turn. Scores and mixes are both that.
typedef struct {
    float *sums;
    long sums_stride;
    const float *factors;
    long factors_stride;
    const char *rows;
    const int32_t *cell;  // row i of the cache is at cell[i] * stride; a tile's are in order
    long stride;
    long count;
    const char *ahead;  // meanwhile, memory is asked for `piece` bytes at ahead + i * stride
    long piece;
} Matmul;

INLINE void add_rows(Matmul p, const int pairs, const int vectors, long width, const long dtype,
                     const bool of_tile) {
    Floats sums[TALL][WIDE];
    UNROLL for (int i = 0; i < pairs * vectors; i++) {
        float *from = p.sums + i / vectors * p.sums_stride + i % vectors * LANES;
        sums[i / vectors][i % vectors] = of_tile ? splat(0) : load(from, LANES);
    }
    for (long i = 0; i < p.count; i++) {
        UNROLL for (int line = 0; line < WIDE * sizeof(Floats); line += CACHE_LINE) {
            if (p.ahead && line < p.piece) __builtin_prefetch(p.ahead + i * p.stride + line);
        }
        const char *row = p.rows + (of_tile ? i * KEYS * sizeof(float) : p.cell[i] * p.stride);
        Floats factors[TALL];
        UNROLL for (int pair = 0; pair < pairs; pair++) {
            factors[pair] = splat(p.factors[pair * p.factors_stride + i]);
        }
        UNROLL for (int v = 0; v < vectors; v++) {
            Floats some = load_as(dtype, row + v * LANES * bytes_of(dtype), width);
            UNROLL for (int pair = 0; pair < pairs; pair++) {
                sums[pair][v] = multiply_add(some, factors[pair], sums[pair][v]);
            }
        }
    }
    UNROLL for (int i = 0; i < pairs * vectors; i++) {
        float *to = p.sums + i / vectors * p.sums_stride + i % vectors * LANES;
        save(to, sums[i / vectors][i % vectors], LANES);
    }
}

// The same for any number of pairs: one copy of `add_rows` for each height.
INLINE void add_all(Matmul p, long pairs, const int vectors, long width, const long dtype,
                    const bool of_tile) {
    for (long tiles = cdiv(pairs, TALL); tiles; tiles--) {
        long height = pairs == tiles * TALL ? TALL : pairs / tiles;
#define HEIGHT(n) if (height == n && n <= TALL) add_rows(p, n, vectors, width, dtype, of_tile);
        HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6)
        p.sums += height * p.sums_stride;
        p.factors += height * p.factors_stride;
        p.ahead = NULL;
        pairs -= height;
    }
}

// What is read after the keys, or values, from j on: more of them, or else `then`.
INLINE const char *following(const Task *task, long j, const char *these, const char *then) {
    return j + KEYS < task->list.count ? these + task->list.cell[j + KEYS] * task->stride : then;
}

// scores[pair][key], in rows of `room`, from queries[pair][d] and the tile of keys from j on.
static void score(float *scores, long room, const float *queries, const Task *task, void *tile,
                  long j) {
    long piece = KEYS * bytes_of(task->dtype);
    Matmul matmul = {
        scores, room, queries, task->size, tile, .stride = piece, .count = task->size,
        .ahead = following(task, j, task->keys, task->values), .piece = piece,
    };
    add_all(matmul, task->pairs, WIDE, LANES, FLOAT32, true);
}

// mixed[pair][d], in rows of `padded`, from weights[pair][key] in rows of `room`.
INLINE void mix(float *mixed, long padded, float *weights, long room, const Task *task,
                const long dtype) {
    for (long j = 0; j < task->list.count; j += KEYS) {
        const char *ahead = following(task, j, task->values, task->next_keys);
        for (long key = j; dtype == INT8 && key < min(j + KEYS, task->list.count); key += LANES) {
            Floats scales = scales_at(task->values, task->list.cell + key, task);
            for (long pair = 0; pair < task->pairs; pair++) {
                *(Floats *)(weights + pair * room + key) *= scales;
            }
        }
        for (long d = 0; d < task->size;) {
            long left = task->size - d;
            int vectors = left >= WIDE * LANES ? WIDE : left >= 2 * LANES ? 2 : 1;
            Matmul matmul = {
                mixed + d, padded, weights + j, room, task->values + d * bytes_of(dtype),
                task->list.cell + j, task->stride, .count = min(task->list.count - j, KEYS),
                .ahead = ahead + d * bytes_of(dtype), .piece = vectors * LANES * bytes_of(dtype),
            };
            if (vectors == WIDE) add_all(matmul, task->pairs, WIDE, LANES, dtype, false);
            if (vectors == 2) add_all(matmul, task->pairs, 2, LANES, dtype, false);
            if (vectors == 1) add_all(matmul, task->pairs, 1, left, dtype, false);
            d += vectors * LANES;
        }
    }
}

// Turns one pair's scores into weights, and returns their total. That is summed in whole
// numbers, so it does not matter which lane a key is in.
static float softmax(Floats *scores, const Task *task, const Mask *mask, long pair) {
    const float ONE = 0x1p30f;
    long vectors = cdiv(task->list.count, LANES);
    Floats peaks = splat(-FLT_MAX);  // finite, so that a query which sees nothing makes no NaN
    for (long i = task->list.open / LANES; i < vectors; i++) {
        scores[i] = where(sees(task, mask, pair, i * LANES), scores[i], splat(-INFINITY));
    }
    for (long i = 0; i < vectors; i++) peaks = larger(scores[i], peaks);
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    Longs totals = {0};
    for (long i = 0; i < vectors; i++) {
        scores[i] = exp_negative(scores[i] - peak);
        Longs twos = (Longs)__builtin_convertvector(scores[i] * ONE, Ints);
        totals += (twos >> 32) + (twos & UINT32_MAX);
    }
    uint64_t total = 0;
    for (int lane = 0; lane < LANES / 2; lane++) total += totals[lane];
    return total ? total / ONE : 1;
}

// to[pair][d] = that pair's q[d], scaled.
static void scale_queries(float *restrict to, const Task *task, const Tensor *q) {
    float scale = 1 / sqrt(task->size);
    for (long pair = 0; pair < task->pairs; pair++) {
        const float *from = floats_at(q, task->sequence, task->query[pair], task->head[pair]);
        for (long d = 0; d < task->size; d++) to[pair * task->size + d] = scale * from[d];
    }
}

// Scores the sinks among the tile's keys again, with their own queries.
static void score_sinks(float *scores, long room, const float *queries, const Task *task,
                        void *tile, long j, int32_t sink) {
    const int32_t *position = task->list.position + j;
    Ints is_sink[WIDE], some = {0};
    for (int v = 0; v < WIDE; v++) some |= is_sink[v] = ints_at(position + v * LANES) < sink;
    if (!any(some)) return;
    Floats from_near[PAIRS][WIDE];
    score((float *)from_near, KEYS, queries, task, tile, j);
    for (long pair = 0; pair < task->pairs; pair++) {
        Floats *own = (Floats *)(scores + pair * room);
        for (int v = 0; v < WIDE; v++) own[v] = where(is_sink[v], from_near[pair][v], own[v]);
    }
}

static void attend(Worker *worker, Task *task, const Mask *mask, const Tensor *const *tensors) {
    const Tensor *out = tensors[0], *q = tensors[1], *q_sink = tensors[2];
    long length = max(integer_at(mask->lengths, task->sequence, 0), 0);
    long most = min(length, (long)mask->sink + mask->reach) + width_of(mask->enter);
    long room = (cdiv(most, KEYS) | 1) * KEYS;  // odd, so that rows spread over the cache
    long padded = cdiv(task->size, 4 * LANES) * 4 * LANES;
    long floats = padded * (KEYS + 3 * task->pairs) + room * (task->pairs + 4);
    float *tile = scratch(worker, floats * sizeof(float));
    if (!tile) return;
    float *queries = tile + padded * KEYS;
    float *sink_queries = queries + task->pairs * padded;
    float *scores = sink_queries + task->pairs * padded;
    float *mixed = scores + task->pairs * room;
    int32_t *list = (int32_t *)(mixed + task->pairs * padded);
    memset(mixed, 0, (task->pairs * padded + 4 * room) * sizeof(float));
    task->list = (Keys){list, list + room, list + 2 * room, list + 3 * room};
    list_keys(task, mask, length);

    scale_queries(queries, task, q);
    if (q_sink->data) scale_queries(sink_queries, task, q_sink);
    for (long j = 0; j < task->list.count; j += KEYS) {
        IN_DTYPE(task->dtype, fill_tile, (void *)tile, task, j);
        score(scores + j, room, queries, task, tile, j);
        if (q_sink->data) score_sinks(scores + j, room, sink_queries, task, tile, j, mask->sink);
    }
    float totals[PAIRS];
    for (long pair = 0; pair < task->pairs; pair++) {
        totals[pair] = softmax((Floats *)(scores + pair * room), task, mask, pair);
    }
    IN_DTYPE(task->dtype, mix, mixed, padded, scores, room, task);
    for (long pair = 0; pair < task->pairs; pair++) {
        float *restrict to = floats_at(out, task->sequence, task->query[pair], task->head[pair]);
        for (long d = 0; d < task->size; d++) to[d] = mixed[pair * padded + d] / totals[pair];
    }
}

// tensors: out, q, q_sink [B, Q, H, D]; keys, values [slots, KV heads, cells, D]; slots [B, 1];
// then those of the mask.
// numbers: nodiag, reach, sink, pinned.
void tree_attention(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *q = tensors[1], *keys = tensors[3], *values = tensors[4], *slots = tensors[5];
    Mask mask = {
        tensors[6], tensors[7], tensors[8], tensors[9], tensors[10], tensors[11], tensors[12],
        numbers[0], numbers[1], numbers[2], numbers[3], keys->size[2],
    };
    long kv_heads = keys->size[1];
    long group = q->size[2] / kv_heads;
    long pairs = group * (mask.only->data ? width_of(mask.only) : q->size[1]);
    long tiles = cdiv(pairs, PAIRS);
    // One more tile reads the K/V once more, which is worth it if the threads then share equally.
    long tasks = q->size[0] * kv_heads * tiles;
    long threads = thread_count(worker);
    bool is_uneven = tasks % threads && tasks < FEW_TASKS * threads;
    if (is_uneven && pairs >= (tiles + 1) * FEW_PAIRS) tiles++;

    FOR_TASKS(number, q->size[0] * kv_heads * tiles) {
        long b = number / tiles / kv_heads;
        long kv_head = number / tiles % kv_heads;
        long first = pairs * (number % tiles) / tiles;
        long slot = integer_at(slots, b, 0);
        if (!in_range(worker, slot, keys->size[0])) return;
        Task task = {
            .sequence = b,
            .size = width_of(q),
            .pairs = pairs * (number % tiles + 1) / tiles - first,
            .keys = bytes_at(keys, slot, kv_head, 0),
            .values = bytes_at(values, slot, kv_head, 0),
            .next_keys = bytes_at(keys, slot, kv_head + 1, 0),
            .dtype = keys->dtype,
            .stride = keys->stride[2] * bytes_of(keys->dtype),
        };
        for (long pair = 0; pair < task.pairs; pair++) {
            long query = (first + pair) / group;
            if (mask.only->data) query = integer_at(mask.only, b, query);
            if (!in_range(worker, query, q->size[1])) return;
            task.query[pair] = query;
            task.head[pair] = kv_head * group + (first + pair) % group;
            task.position[pair] = integer_at(mask.query_positions, b, query);
            task.enter[pair] = integer_at(mask.query_enter, b, query);
        }
        attend(worker, &task, &mask, tensors);
    }
}
