// Each row's k likeliest tokens, and the softmax of their logits. The reference is in top_k.py.
#include "runtime/kernel.h"

enum { SCAN = 8 * LANES };  // logits that one test can pass over

// As in PyTorch, NaN beats every number. Among equals, the lowest token wins.
INLINE bool beats(float a, float b) { return a > b || (isnan(a) && !isnan(b)); }

INLINE bool any_above(const float *logits, int count, float bar) {
    Ints below = ~(Ints){0};
    UNROLL for (int i = 0; i < count; i += LANES) below &= load(logits + i, LANES) <= bar;
    return any(~below);
}

void top_k(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    const Tensor *all_tokens = tensors[0], *probs = tensors[1], *all_logits = tensors[2];
    long k = width_of(probs);
    long vocabulary = width_of(all_logits);
    FOR_TASKS(row, rows_of(probs)) {
        const float *logits = row_of(all_logits, row);
        int64_t *tokens = (int64_t *)all_tokens->data + row * k;
        float *best = row_of(probs, row);  // their logits, for now
        for (long start = 0; start < vocabulary; start += SCAN) {
            long stop = min(start + SCAN, vocabulary);
            UNROLL for (int i = 0; i < SCAN * sizeof(float); i += CACHE_LINE) {
                __builtin_prefetch((const char *)(logits + start) + AHEAD + i);
            }
            bool has_bar = start >= k && stop - start == SCAN;
            if (has_bar && !any_above(logits + start, SCAN, best[k - 1])) continue;
            for (long token = start; token < stop; token++) {
                bool may_skip = has_bar && token % LANES == 0;
                if (may_skip && !any_above(logits + token, LANES, best[k - 1])) {
                    token += LANES - 1;
                    continue;
                }
                if (token >= k && !beats(logits[token], best[k - 1])) continue;
                long rank = min(token, k - 1);
                for (; rank > 0 && beats(logits[token], best[rank - 1]); rank--) {
                    best[rank] = best[rank - 1];
                    tokens[rank] = tokens[rank - 1];
                }
                best[rank] = logits[token];
                tokens[rank] = token;
            }
        }
        float peak = best[0];
        float total = 0;
        for (long i = 0; i < k; i++) best[i] = expf(best[i] - peak);
        for (long i = 0; i < k; i++) total += best[i];
        for (long i = 0; i < k; i++) best[i] /= total;
    }
}
