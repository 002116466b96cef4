// The tables of `auto`, and the tree that they suggest. The twins in tables.py say what each
// function means. A call takes microseconds, so Python makes it directly, on one thread.
#include "runtime/kernel.h"

enum { CONTEXT = 8, WIDTH = 16, WAYS = 8, KEPT_WAYS = 6 };
enum { TEXT, ROW, ACCEPTED, DRAFT };
enum { MAX_COUNT = 1 << 20, LEASE = 1024, MAX_LEASES = 32 };
static const float MIN_SHARE = 0.003f;
static const float MAX_SCORE = 30;
static const float LEARNING_RATE = 0.02f;
static const uint64_t MIXER = 0x9E3779B97F4A7C15;
enum { MAX_SOURCES = 32, MAX_CANDIDATES = MAX_SOURCES * WIDTH };

typedef struct { int64_t seed, kind, kept, length, skip, memory; } Source;
typedef struct { uint32_t count, written; } Counts;
typedef float Weights[2][3];  // of one source
typedef int32_t Context[CONTEXT];

typedef struct {
    const Source *sources;
    uint64_t *keys;  // this and the next three: one for each entry
    Counts *counts;
    int32_t (*tokens)[WIDTH];
    float (*shares)[WIDTH];
    Weights *weights;
    long source_count, buckets, vocabulary, horizon, owner, clock;
    double temperature;
    const float *noise[];
} View;

typedef struct {
    const Source *source;
    uint64_t key;
    long bucket;  // its first entry
    long entry;  // or -1
} Place;

INLINE uint64_t stir(uint64_t key, int64_t token) {
    key = (key + token) * MIXER;
    return key ^ key >> 32;
}

INLINE long find(const View *view, const Place *place) {
    for (long entry = place->bucket; entry < place->bucket + WAYS; entry++) {
        if (view->keys[entry] == place->key) return entry;
    }
    return -1;
}

// A context's place for each source of one kind, or of any if that is -1. Returns how many.
// The model has swept the tables out of the chip's cache, so memory is asked for all at once.
static int locate(Place *places, const View *view, long kind, const Context context) {
    int count = 0;
    const Source *end = view->sources + view->source_count;
    for (const Source *source = view->sources; source < end; source++) {
        if (kind >= 0 && source->kind != kind) continue;
        uint64_t key = stir(source->seed + (source->kept ? 0 : view->owner << 32), 0);
        long stop = CONTEXT - source->skip;
        for (long i = stop - source->length; i < stop; i++) key = stir(key, context[i]);
        long bucket = (uint32_t)(key >> 32) % (uint32_t)view->buckets * (long)WAYS;
        places[count++] = (Place){source, key | 1, bucket};
        __builtin_prefetch(view->keys + bucket);
        __builtin_prefetch(view->counts + bucket);
    }
    for (Place *place = places; place < places + count; place++) {
        place->entry = find(view, place);
        if (place->entry < 0) continue;
        __builtin_prefetch(view->tokens[place->entry]);
        __builtin_prefetch(view->shares[place->entry]);
    }
    return count;
}

static long oldest(const View *view, const Place *place) {
    long found = place->bucket + (place->source->kept ? 0 : KEPT_WAYS);
    long stop = place->bucket + (place->source->kept ? KEPT_WAYS : WAYS);
    for (long entry = found + 1; entry < stop; entry++) {
        if (view->counts[entry].written < view->counts[found].written) found = entry;
    }
    return found;
}

static void blend(int32_t *held, float *mean, const int64_t *tokens, const float *shares, int k,
                  float rate) {
    for (int j = 0; j < WIDTH; j++) mean[j] *= 1 - rate;
    for (int i = 0; i < k; i++) {
        if (!(shares[i] >= MIN_SHARE)) continue;
        int j = 0;
        while (j < WIDTH && held[j] != tokens[i]) j++;
        if (j < WIDTH) {
            mean[j] += shares[i] * rate;
            continue;
        }
        int least = 0;
        for (j = 1; j < WIDTH && mean[least] > 0; j++) least = mean[j] < mean[least] ? j : least;
        if (mean[least] < shares[i] * rate) {
            held[least] = tokens[i];
            mean[least] = shares[i] * rate;
        }
    }
}

void record(const View *view, int kind, int rows, int k, const Context *contexts,
            const int64_t *tokens, const float *shares) {
    Place places[MAX_SOURCES];
    for (long row = 0; row < rows; row++) {
        int count = locate(places, view, kind, contexts[row]);
        for (Place *place = places; place < places + count; place++) {
            long entry = find(view, place);  // again: the source before may have taken its way
            if (entry < 0) {
                entry = oldest(view, place);
                view->keys[entry] = place->key;
                view->counts[entry].count = 0;
            }
            long seen = min(view->counts[entry].count + 1L, MAX_COUNT);
            long lease = place->source->kept * LEASE * min(seen - 1, MAX_LEASES);
            view->counts[entry] = (Counts){seen, view->clock + lease};
            blend(view->tokens[entry], view->shares[entry], tokens + row * k, shares + row * k, k,
                  1.0f / min(seen, place->source->memory));
        }
    }
}

typedef struct {
    int count;
    int32_t tokens[MAX_CANDIDATES];
    float chances[MAX_CANDIDATES];
    Weights *weights;  // the set that gave them
    Place places[MAX_SOURCES];
    int16_t candidates[MAX_SOURCES][WIDTH];  // which each source suggests, or -1
} Expectation;

INLINE float sureness(const View *view, long entry) {
    return 1 - 1 / sqrtf(view->counts[entry].count);
}

INLINE float noise_of(const View *view, int depth, int32_t token) {
    return depth < view->horizon ? view->temperature * view->noise[depth][token] : 0;
}

static void expect(Expectation *out, const View *view, const Context context, int depth) {
    enum { SLOTS = 2 * MAX_CANDIDATES };
    int16_t slots[SLOTS];  // a small hash table, from a token to its number among the candidates
    memset(slots, -1, sizeof slots);
    int sources = locate(out->places, view, -1, context);
    bool drafted = false;
    for (int s = 0; s < sources; s++) {
        drafted |= out->places[s].entry >= 0 && view->sources[s].kind == DRAFT;
    }
    Weights *weights = out->weights = view->weights + drafted * (sources + 1);

    float *scores = out->chances;
    float none = weights[sources][0][2];
    int count = 0;
    for (int s = 0; s < sources; s++) {
        long entry = out->places[s].entry;
        if (entry < 0) continue;
        float sure = sureness(view, entry);
        float a = weights[s][0][0] + sure * weights[s][1][0];
        float b = weights[s][0][1] + sure * weights[s][1][1];
        none += weights[s][0][2] + sure * weights[s][1][2];
        for (int j = 0; j < WIDTH; j++) {
            int32_t token = view->tokens[entry][j];
            float share = view->shares[entry][j];
            out->candidates[s][j] = -1;
            if (!(share > 0) || token < 0 || token >= view->vocabulary) continue;
            int slot = token % SLOTS;
            while (slots[slot] >= 0 && out->tokens[slots[slot]] != token) slot = (slot + 1) % SLOTS;
            if (slots[slot] < 0) {
                slots[slot] = count++;
                out->tokens[count - 1] = token;
                scores[count - 1] = weights[sources][0][0] * noise_of(view, depth, token);
            }
            out->candidates[s][j] = slots[slot];
            scores[slots[slot]] += a + b * sqrtf(share);
        }
    }
    float total = 1;
    for (int i = 0; i < count; i++) total += scores[i] = expf(fminf(scores[i] - none, MAX_SCORE));
    for (int i = 0; i < count; i++) out->chances[i] /= total;
    out->count = count;
}

typedef struct {
    float chance;
    int32_t parent, token, depth;
} Node;

INLINE bool precedes(Node a, Node b) {
    if (a.chance != b.chance) return a.chance > b.chance;
    return a.parent != b.parent ? a.parent < b.parent : a.token < b.token;
}

// contexts[0] is given. Returns the number of rows.
int grow(const View *view, int rows, int max_depth, Context *contexts, int32_t *parents,
         int32_t *depths, float *chances) {
    Node nodes[rows];  // the rows so far, and after them the best of the frontier, in order
    nodes[0] = (Node){.chance = 1, .parent = -1};
    int count = 1;
    Expectation expected;
    for (int row = 0; row < count; row++) {
        Node node = nodes[row];
        parents[row] = node.parent;
        depths[row] = node.depth;
        chances[row] = node.chance;
        if (row) {
            memcpy(contexts[row], contexts[node.parent] + 1, (CONTEXT - 1) * sizeof(int32_t));
            contexts[row][CONTEXT - 1] = node.token;
        }
        if (row == rows - 1 || node.depth >= max_depth) continue;
        expect(&expected, view, contexts[row], node.depth);
        for (int i = 0; i < expected.count; i++) {
            float chance = node.chance * expected.chances[i];
            Node child = {chance, row, expected.tokens[i], node.depth + 1};
            if (count == rows && !precedes(child, nodes[rows - 1])) continue;
            count += count < rows;
            int place = count - 1;
            for (; place > row + 1 && precedes(child, nodes[place - 1]); place--) {
                nodes[place] = nodes[place - 1];
            }
            nodes[place] = child;
        }
    }
    return count;
}

static void learn(const View *view, const Context context, int depth, int64_t token) {
    Expectation expected;
    expect(&expected, view, context, depth);
    Weights *weights = expected.weights;
    float *last = weights[view->source_count][0];
    float *steps = expected.chances;  // each candidate's error, times the rate
    float none = 0;
    for (int i = 0; i < expected.count; i++) {
        steps[i] = LEARNING_RATE * ((expected.tokens[i] == token) - expected.chances[i]);
        none -= steps[i];
        last[0] += steps[i] * noise_of(view, depth, expected.tokens[i]);
    }
    last[2] += none;
    for (int s = 0; s < view->source_count; s++) {
        long entry = expected.places[s].entry;
        if (entry < 0) continue;
        float step[3] = {0, 0, none};
        for (int j = 0; j < WIDTH; j++) {
            if (expected.candidates[s][j] < 0) continue;
            step[0] += steps[expected.candidates[s][j]];
            step[1] += steps[expected.candidates[s][j]] * sqrtf(view->shares[entry][j]);
        }
        for (int i = 0; i < 3; i++) {
            weights[s][0][i] += step[i];
            weights[s][1][i] += step[i] * sureness(view, entry);
        }
    }
}

// `path` holds `depths` rows, and then the token that followed each.
void absorb(const View *view, int rows, int k, const Context *contexts, const int64_t *tokens,
            const float *shares, int depths, const int64_t *path) {
    const int64_t *new = path + depths;
    const float CERTAIN = 1;
    for (int depth = 0; depth < depths; depth++) {
        learn(view, contexts[path[depth]], depth, new[depth]);
    }
    for (int depth = 0; depth < depths; depth++) {
        long row = path[depth];
        record(view, TEXT, 1, 1, contexts + row, new + depth, &CERTAIN);
        record(view, ACCEPTED, 1, k, contexts + row, tokens + row * k, shares + row * k);
    }
    for (long row = rows - 1; row >= 0; row--) {
        record(view, ROW, 1, k, contexts + row, tokens + row * k, shares + row * k);
    }
}
