// What a C kernel works with. Every thread calls it, and takes tasks until none is left. A task
// makes its outputs whole, so it does not matter which thread takes it.
#pragma once
#include "vector.h"

enum { FLOAT32, BFLOAT16, FLOAT16, INT64, INT32, INT8 };  // as in launch.py
enum { CACHE_LINE = 64 };  // bytes
enum { AHEAD = 3072 };  // bytes; memory is asked this far ahead of a read, over all its streams

// Always four axes, with ones in front. An absent tensor has no data.
typedef struct {
    void *data;
    long dtype;
    long size[4];
    long stride[4];  // in elements
} Tensor;

typedef struct Worker Worker;
typedef void Kernel(Worker *worker, const Tensor *const *tensors, const double *numbers);

static long next_task(Worker *worker, long tasks);  // or -1
static long thread_count(const Worker *worker);
static void *scratch(Worker *worker, long bytes);  // the thread's own, until it asks again; or NULL
static bool in_range(Worker *worker, long index, long size);  // if not, Python raises IndexError

#define FOR_TASKS(task, tasks) for (long task; (task = next_task(worker, tasks)) >= 0;)

// Asks memory for what will soon be read.
INLINE void ask_for(const void *from, long bytes) {
    for (long i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const char *)from + i);
}

// Of a contiguous tensor, seen as a matrix.
INLINE long rows_of(const Tensor *x) { return x->size[0] * x->size[1] * x->size[2]; }
INLINE long width_of(const Tensor *x) { return x->size[3]; }
INLINE float *row_of(const Tensor *x, long row) { return (float *)x->data + row * width_of(x); }

// x[i, j, k], of floats whose last axis is dense.
INLINE float *floats_at(const Tensor *x, long i, long j, long k) {
    return (float *)x->data + i * x->stride[0] + j * x->stride[1] + k * x->stride[2];
}

INLINE long bytes_of(long dtype) { return dtype == FLOAT32 ? 4 : dtype == INT8 ? 1 : 2; }

// The same, of any dtype.
INLINE char *bytes_at(const Tensor *x, long i, long j, long k) {
    long index = i * x->stride[0] + j * x->stride[1] + k * x->stride[2];
    return (char *)x->data + index * bytes_of(x->dtype);
}

// `load` and `save`, for numbers that are kept in any dtype. Int8 can only be loaded.
INLINE Floats load_as(long dtype, const void *from, long count) {
    if (dtype == FLOAT32) return load(from, count);
    uint16_t some[LANES] = {0};
    if (count < LANES) from = memcpy(some, from, count * bytes_of(dtype));
    if (dtype == INT8) return load_int8(from);
    return dtype == BFLOAT16 ? load_bfloat16(from) : load_float16(from);
}

INLINE void save_as(long dtype, void *to, Floats x, long count) {
    if (dtype == FLOAT32) return save(to, x, count);
    Halves halves = dtype == BFLOAT16 ? to_bfloat16(x) : to_float16(x);
    if (count >= LANES) memcpy(to, &halves, sizeof halves);
    if (count < LANES) memcpy(to, &halves, count * sizeof halves[0]);
}

// For rounding to integers.
static const float TINY = 1e-30f;  // as in kv.py
typedef union {
    float number;
    int32_t bits;
} Float;

// Floats of one sign keep their order as integers, and a NaN is the largest, so it is passed on.
INLINE float largest_size(const float *x, long count) {
    int32_t top = 0;
    for (long i = 0; i < count; i++) {
        int32_t size = (Float){x[i]}.bits & INT32_MAX;
        top = size > top ? size : top;
    }
    return (Float){.bits = top}.number;
}

INLINE uint32_t to_whole(float x) {
    return (uint32_t)(Float){x + ROUNDER}.bits - (Float){ROUNDER}.bits;
}

// Calls one copy of an inline function for each dtype, which is its last argument.
#define IN_DTYPE(dtype, function, ...)                     \
    (dtype == FLOAT32    ? function(__VA_ARGS__, FLOAT32)  \
     : dtype == BFLOAT16 ? function(__VA_ARGS__, BFLOAT16) \
     : dtype == INT8     ? function(__VA_ARGS__, INT8)     \
                         : function(__VA_ARGS__, FLOAT16))

// x[i, j], of a matrix of integers.
INLINE long integer_at(const Tensor *x, long i, long j) {
    return ((const int64_t *)x->data)[i * x->stride[2] + j * x->stride[3]];
}
