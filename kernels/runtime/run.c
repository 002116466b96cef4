// Runs a list of kernel calls on PyTorch's own threads. This is the one file that is compiled.
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "../attention.c"
#include "../copies.c"
#include "../linear.c"
#include "../pointwise.c"
#include "../quantized.c"
#include "../rmsnorm.c"
#include "../rope.c"
#include "../rounding.c"
#include "../store.c"
#include "../swiglu.c"
#include "../tables.c"
#include "../top_k.c"

enum { MAX_TENSORS = 14, MAX_NUMBERS = 4 };  // as in launch.py
enum { OK, OUT_OF_RANGE, OUT_OF_MEMORY };  // as in launch.py
enum { NEIGHBOURS = 2 };  // a thread that has done its share helps this many others
enum { SPINS = 2000 };  // a thread that has waited this long offers its core to others

typedef struct {
    Kernel *kernel;
    int32_t waits;  // for every thread to finish the earlier calls
    int32_t count;  // of tensors
    int32_t tensors[MAX_TENSORS];  // places in the table
    double numbers[MAX_NUMBERS];
} Call;

// The OpenMP runtime that PyTorch has loaded. Linking to one could bring in a second pool.
typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*thread)(void);
    int (*threads)(void);
} OpenMP;

typedef struct {
    const OpenMP *openmp;  // NULL for one thread
    const Call *calls;
    long count;
    const Tensor *table;
    atomic_ullong *taken;  // [threads, calls]: tasks gone from a share's front, and from its back
    atomic_int status;
    atomic_long core_ns;  // the time that the threads really had a core
    _Alignas(CACHE_LINE) atomic_long arrivals;
} Job;

struct Worker {
    Job *job;
    long thread;
    long threads;
    long call;
    long helped;  // shares of this call that it has seen the end of
    long barriers;
    void *scratch;
    long scratch_bytes;
};

// Each thread walks its own share in order, which reads memory in long runs. Then it takes from
// the back of a neighbour's, since cores are seldom equally fast.
static long next_task(Worker *worker, long tasks) {
    for (; worker->helped < min(1 + NEIGHBOURS, worker->threads); worker->helped++) {
        long owner = (worker->thread + worker->helped) % worker->threads;
        long start = cdiv(tasks * owner, worker->threads);
        long stop = cdiv(tasks * (owner + 1), worker->threads);
        if (worker->helped && stop - start < 2) continue;
        atomic_ullong *taken = worker->job->taken + owner * worker->job->count + worker->call;
        uint64_t one = worker->helped ? 1ull << 32 : 1;
        uint64_t before = atomic_fetch_add_explicit(taken, one, memory_order_relaxed);
        long front = (uint32_t)before;
        long back = before >> 32;
        if (front + back < stop - start) return worker->helped ? stop - 1 - back : start + front;
    }
    return -1;
}

static long thread_count(const Worker *worker) { return worker->threads; }

static void *scratch(Worker *worker, long bytes) {
    if (bytes > worker->scratch_bytes || !worker->scratch) {
        free(worker->scratch);
        worker->scratch = aligned_alloc(CACHE_LINE, cdiv(max(bytes, 1), CACHE_LINE) * CACHE_LINE);
        worker->scratch_bytes = bytes;
    }
    if (!worker->scratch) worker->job->status = OUT_OF_MEMORY;
    return worker->scratch;
}

static bool in_range(Worker *worker, long index, long size) {
    bool inside = 0 <= index && index < size;
    if (!inside) worker->job->status = OUT_OF_RANGE;
    return inside;
}

static void barrier(Worker *worker) {
    long everyone = ++worker->barriers * worker->threads;
    worker->job->arrivals++;
    for (long spins = 0; worker->job->arrivals < everyone; spins++) {
        relax();
        if (spins > SPINS) sched_yield();
    }
}

static long core_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

// The weights have pushed the calls and the table out of the cache since the last step.
INLINE void ask_for_call(const Job *job, const Call *call) {
    ask_for(call + 1, sizeof *call);
    for (int i = 0; i < call->count; i++) ask_for(job->table + call->tensors[i], sizeof(Tensor));
}

static void work(void *shared) {
    Job *job = shared;
    Worker worker = {.job = job, .threads = 1};
    if (job->openmp) {
        worker.thread = job->openmp->thread();
        worker.threads = job->openmp->threads();
    }
    long started = core_ns();
    for (; worker.call < job->count; worker.call++) {
        const Call *call = job->calls + worker.call;
        const Tensor *tensors[MAX_TENSORS];
        for (int i = 0; i < call->count; i++) tensors[i] = job->table + call->tensors[i];
        if (worker.call + 1 < job->count) ask_for_call(job, call + 1);
        if (call->waits) barrier(&worker);
        worker.helped = 0;
        call->kernel(&worker, tensors, call->numbers);
    }
    barrier(&worker);  // so that a thread with few tasks is not taken for one with no core
    job->core_ns += core_ns() - started;
    free(worker.scratch);
}

// Returns a status. `table` holds the tensors that the calls name.
int run(const Call *calls, int count, const Tensor *table, const OpenMP *openmp, int threads,
        double *core_seconds) {
    Job job = {.calls = calls, .count = count, .table = table};
    job.taken = calloc((size_t)threads * count + 1, sizeof *job.taken);
    if (!job.taken) return OUT_OF_MEMORY;
    if (threads > 1) {
        job.openmp = openmp;
        openmp->parallel(work, &job, threads, 0);
    } else {
        work(&job);
    }
    free(job.taken);
    *core_seconds = job.core_ns / 1e9;
    return job.status;
}
