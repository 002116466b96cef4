// Rounds a matrix to 8 or 4 bits. The reference is in rounding.py. A vector's lanes are outputs.
#include "quantized.h"

INLINE Floats to_integer(Floats x, int bits) {
    Floats most = splat(offset_of(bits) - 1);
    x = larger(x, splat(-offset_of(bits)));
    return where(x > most, most, x) + ROUNDER - ROUNDER;
}

// stored[input], for one group of the LANES outputs from `first` on.
static void load_group(Floats *stored, const Tensor *matrix, long first, long group,
                       const float *input_scales) {
    long dtype = matrix->dtype;
    for (long i = 0; i < GROUP; i += LANES) {
        long input = group * GROUP + i;
        for (long lane = 0; lane < LANES; lane++) {
            stored[i + lane] = splat(0);
            if (first + lane >= rows_of(matrix) || input >= width_of(matrix)) continue;
            const char *from = bytes_at(matrix, 0, 0, first + lane) + input * bytes_of(dtype);
            Floats some = load_as(dtype, from, width_of(matrix) - input);
            stored[i + lane] = some / load(input_scales + i, LANES);
        }
        transpose(stored + i);
    }
}

static Floats best_scales(const Floats *stored, const float *input_scales, const Tensor *targets,
                          int bits) {
    float importance[GROUP];
    Floats peak = splat(0), scales = splat(1), best = splat(0);
    for (int i = 0; i < GROUP; i++) {
        importance[i] = 1 / (input_scales[i] * input_scales[i]);
        peak = where(size_of(stored[i]) > size_of(peak), stored[i], peak);
    }
    for (long t = 0; t < width_of(targets); t++) {
        Floats factor = row_of(targets, 0)[t] / peak;
        Floats overlap = splat(0), squares = splat(0);
        for (int i = 0; i < GROUP; i++) {
            Floats tried = to_integer(stored[i] * factor, bits);
            overlap += importance[i] * tried * stored[i];
            squares += importance[i] * tried * tried;
        }
        Floats fitted = overlap / squares;
        Floats gain = overlap * fitted;
        scales = where(gain > best, fitted, scales);
        best = where(gain > best, gain, best);
    }
    return scales;
}

static void save_group(uint32_t *words, const Floats *stored, Floats scales, int bits) {
    for (int i = 0; i < GROUP; i++) {
        Ints whole = __builtin_convertvector(to_integer(stored[i] / scales, bits), Ints);
        uint32_t *to = words + word_of(i, bits) * OUTPUTS;
        Words placed = (Words)(whole + offset_of(bits)) << shift_of(i, bits);
        save(to, (Floats)((Words)load(to, LANES) | placed), LANES);
    }
}

// tensors: the weight's three, of which the words start as zeros; the matrix; the peaks to try.
void quantize(Worker *worker, const Tensor *const *tensors, const double *numbers) {
    Quantized weight = quantized_in(tensors);
    FOR_TASKS(panel, weight.panels) {
        for (long lane = 0; lane < OUTPUTS; lane += LANES) {
            for (long group = 0; group < weight.groups; group++) {
                const float *input_scales = weight.input_scales + group * GROUP;
                Floats stored[GROUP];
                load_group(stored, tensors[3], panel * OUTPUTS + lane, group, input_scales);
                uint16_t *scales = scales_of(&weight, panel, group) + lane;
                Floats best = best_scales(stored, input_scales, tensors[4], weight.bits);
                save_as(BFLOAT16, scales, best, LANES);
                uint32_t *words = words_of(&weight, panel, group) + lane;
                save_group(words, stored, load_bfloat16(scales), weight.bits);
            }
        }
    }
}
