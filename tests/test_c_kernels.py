"""Each C kernel against its reference on odd shapes, in every variant that this machine can run.

As a script, it runs the same checks on builds with the address sanitizer.
"""

import ctypes
import itertools
import math
import os
import random
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, ROOT, Oracle, run, tiny_model
from internals import tree_mask
from torch import nn

from nanolook.config import ModelConfig
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.sampler import Sampler
from nanolook.decoding.tuning import tune
from nanolook.drafters import evidence
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter, Tree
from nanolook.kernels import (
    attention,
    copies,
    linear,
    pointwise,
    quantized,
    rmsnorm,
    rope,
    rounding,
    store,
    swiglu,
    tables,
    top_k,
)
from nanolook.kernels.kv import CachedKV, cell_width, to_cells
from nanolook.kernels.mask import RingBuffer, Rule
from nanolook.kernels.quantized_weight import Quantized, in_groups
from nanolook.kernels.runtime import build, launch, packed
from nanolook.kvcache import Streaming
from nanolook.lookahead import Lookahead
from nanolook.quantizing import quantize

DTYPES = torch.float32, torch.bfloat16, torch.float16
CACHE_DTYPES = *DTYPES, torch.int8
QUANTIZED = (4, 8), (8, 8), (8, 16)  # the bits of a weight, and of its activations
SANITIZED = "-O0", "-fsanitize=address"
ZERO = torch.tensor([[0]])
close = partial(torch.testing.assert_close, atol=2e-5, rtol=2e-5, check_dtype=False)


@pytest.fixture(params=build.runnable_variants())
def variant(request, monkeypatch):
    library = ctypes.CDLL(build.build(request.param))
    monkeypatch.setattr(build, "library", lambda: library)
    return request.param


def in_c(function, *args):
    """With no reference to fall back on."""
    result = function.__wrapped__(*args)
    assert result is not NotImplemented
    return result


def gapped(*shape):
    return torch.randn(*(size + 1 for size in shape))[tuple(map(slice, shape))]


def packed_copy(values):
    weight = nn.Parameter(values.clone())
    packed.pack_all([weight])
    return weight


def check_matmuls(variant):
    shapes = (1, 1), (33, 31), (64, 64), (167, 101)
    for dtype, (outputs, inputs) in itertools.product(DTYPES, shapes):
        values = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        weight, bias, x = packed_copy(values), torch.randn(outputs), gapped(397, inputs)
        rounds = variant == "avx512_bf16" and dtype == torch.bfloat16
        wanted = F.linear((x.bfloat16() if rounds else x).double(), values.double())
        whole = in_c(linear.linear_c, x, weight)
        close(whole, wanted)
        close(in_c(linear.linear_c, x[None, :5], weight, bias)[0], wanted[:5] + bias)
        for rows in (*range(19), 25, 31, 49, 97):
            assert in_c(linear.linear_c, x[3 : 3 + rows], weight).equal(whole[3 : 3 + rows])
        ids = torch.arange(outputs).repeat(2, 1)
        assert packed.embedding_c(ids, weight).equal(values[ids].float())
        assert weight.unpack().equal(values.float())


def check_quantized_matmuls(_):
    shapes = (1, 1), (33, 31), (64, 64), (167, 101), (300, 7)
    for (bits, input_bits), (outputs, inputs) in itertools.product(QUANTIZED, shapes):
        values = torch.randn(outputs, inputs) / inputs**0.5
        x, bias = gapped(101, inputs), torch.randn(outputs)
        values[0], x[0], x[1], x[2] = 0.1, 1, -1, 0  # the largest sums, and the least
        scales = in_groups(torch.rand(inputs) * (outputs != 64)) + 0.5
        parts = rounding.quantize(values, bits, scales)
        weight = Quantized(parts, values.shape, torch.float32, input_bits)
        whole = in_c(quantized.quantized_linear_c, x, weight)
        close(whole, quantized.quantized_linear(x, weight))
        close(in_c(quantized.quantized_linear_c, x[None, :5], weight, bias)[0], whole[:5] + bias)
        for rows in (*range(15), 25, 49, 97):
            some = slice(3, 3 + rows)
            assert in_c(quantized.quantized_linear_c, x[some], weight).equal(whole[some])
        x[4, -1], x[5, 0] = math.nan, math.inf
        is_finite = in_c(quantized.quantized_linear_c, x[3:7], weight).isfinite()
        assert is_finite[::3].all() and not is_finite[1:3].any()
        ids = torch.arange(outputs).repeat(2, 1)
        for look_up in (quantized.quantized_embedding_c.__wrapped__, quantized.quantized_embedding):
            assert look_up(ids, weight).equal(weight.read()[ids])
        with pytest.raises(IndexError):
            quantized.quantized_embedding_c(ZERO + outputs, weight)


def check_rounding_to_integers(_):
    """The numbers have few digits, so that both sides' sums are exact."""
    shapes = (1, 1), (33, 31), (64, 64), (67, 101)
    for bits, dtype, (outputs, inputs) in itertools.product((4, 8), DTYPES, shapes):
        values = (20 * gapped(outputs, inputs)).round().to(dtype)
        scales = in_groups(torch.randint(2, [inputs])).exp2()
        found = in_c(rounding.quantize_c, values, bits, scales)
        assert all(map(torch.equal, found, rounding.quantize(values, bits, scales)))


def check_every_float16(_):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).view(256, 256)
    found = packed.embedding_c(torch.arange(256), packed_copy(values))
    close(found, values, atol=0, rtol=0, equal_nan=True)


def check_norms_and_gates(_):
    for shape in (1, 1), (2, 3, 15), (1, 7, 97), (2, 3, 2, 1100):
        x, other, weight = gapped(*shape), gapped(*shape), torch.randn(shape[-1])
        for delta in (None, other):
            args = x, weight, 1e-5, delta
            close(in_c(rmsnorm.rms_norm_c, *args), rmsnorm.rms_norm(*args))
        for gate in (x, 200 * x):
            close(in_c(swiglu.swiglu_c, gate, other), swiglu.swiglu(gate, other))
    odd = torch.tensor([math.nan, math.inf, 0.0, -1e30])
    close(in_c(swiglu.swiglu_c, odd, odd), swiglu.swiglu(odd, odd), equal_nan=True)


def check_rope_and_the_cache_write(_):
    cells, slots = torch.tensor([[6, 0, 1], [2, 3, 4]]), torch.tensor([[2], [0]])
    for size, sequences in (2, 1), (10, 2), (70, 1), (128, 2):
        k, v = gapped(2, 3, 5, size), gapped(2, 3, 5, size)
        cos_sin = rope.rotation(cells[:sequences] + 900, ModelConfig(head_dim=size))
        close(in_c(rope.rope_c, k, cos_sin), rope.rope(k, cos_sin))
        v[0, 0] = 0
        for dtype in CACHE_DTYPES:
            found, wanted = torch.zeros(2, 2, 3, 5, 7, cell_width(size, dtype), dtype=dtype)
            in_c(store.store_c, k, v, CachedKV(*found, slots), cells)
            store.store(k, v, CachedKV(*wanted, slots), cells)
            assert found.equal(wanted)


def check_rounding_to_16_bits(_):
    """Every tie of either dtype and its neighbours, the subnormal and the infinite included."""
    ties = torch.arange(-(1 << 19), 1 << 19, dtype=torch.int32) << 12
    k = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32).view(1, 1, 1, -1)
    for dtype in DTYPES[1:]:
        keys, values = torch.zeros(2, *k.shape, dtype=dtype)
        in_c(store.store_c, k, k, CachedKV(keys, values, ZERO), ZERO)
        close(keys, k.to(dtype), atol=0, rtol=0, equal_nan=True)


def check_attention(_):
    draw = random.Random(0)
    rules = Rule(), Rule(True), Rule(reach=6), Rule(True, 0), Rule(False, 5, 3), Rule(True, 40, 19)
    shapes = (1, 1, 1, 2), (5, 3, 1, 64), (21, 6, 2, 34), (9, 4, 4, 80), (70, 5, 1, 16)
    cases = itertools.product(rules, shapes, CACHE_DTYPES)
    for rule, (rows, heads, kv_heads, size), dtype in cases:
        lengths = [0, draw.randrange(1, 9), draw.randrange(60, 150)]
        trees = [Tree(0) for _ in lengths]
        for tree, row in itertools.product(trees, range(1, rows)):
            tree.scratch(draw.randrange(max(row - 3, 0), row), 0)
        ring = RingBuffer(rule.sink, rule.sink + (150 if rule.reach is None else rule.reach) + rows)
        asked = sorted(draw.sample(range(rows), draw.randint(1, rows)))
        mask = tree_mask(rule, ring, trees, lengths, asked)
        q, q_sink = (gapped(3, len(asked), heads, size) for _ in range(2))
        q_sink = q_sink if rule.sink else None
        cache = to_cells(torch.randn(2, 4, kv_heads, ring.size, size), dtype)
        kv = CachedKV(*cache, torch.tensor(draw.sample(range(4), 3))[:, None])
        found = in_c(attention.tree_attention_c, q, kv, mask, q_sink)
        close(found, attention.tree_attention(q, kv, mask, q_sink))

        last_only = replace(mask, only=torch.full((3, 1), len(asked) - 1))
        found[:, :-1] = 0
        assert in_c(attention.tree_attention_c, q, kv, last_only, q_sink).equal(found)


def check_top_k(_):
    for vocabulary, k in (1, 1), (5, 8), (129, 1), (1000, 8), (4097, 200):
        logits = torch.stack([torch.randperm(vocabulary) / 99 for _ in range(6)]).view(2, 3, -1)
        close(in_c(top_k.top_k_c, logits, k), top_k.top_k(logits, k))
    ties = torch.zeros(3, 700)
    ties[0, [300, 650]], ties[1, 400], ties[2] = 1, math.nan, -math.inf
    assert in_c(top_k.top_k_c, ties, 1)[0][:, 0].equal(ties.max(1).indices)


def check_copies(_):
    x, y, rows = gapped(2, 5, 19), gapped(2, 5, 19), torch.tensor([[4, 0, 4], [1, 2, 3]])
    assert in_c(copies.pick_c, x, rows).equal(copies.pick(x, rows))
    for groups in (1, 2, 3, 5):
        parts = [x[:, number::groups] for number in range(groups)]
        assert in_c(copies.interleave_c, parts).equal(x) and copies.interleave(parts).equal(x)
    aten, dense = torch.ops.aten, (x.contiguous(), y.contiguous())
    cases = [(aten.add.Tensor, *dense), (aten.clone.default, dense[0])]
    cases += [(aten.new_zeros.default, x, (3, 1)), (aten.zeros_like.default, x)]
    for operator, *args in cases:
        assert copies.STAND_INS[operator](*args).equal(operator(*args))
    assert copies.STAND_INS[aten.add.Tensor](x, y) is NotImplemented  # its result has other strides


ODD = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1e-30, -1e30, 0.1])


def check_arithmetic_is_pytorchs_bit_for_bit(_):
    aten = torch.ops.aten
    shapes = (2, 3, 5, 37), (3, 1, 37), (2, 1, 5, 1), (37,), (), (1, 1)
    pairs = [*itertools.product(map(torch.randn, shapes), repeat=2), (ODD, ODD[:, None])]
    pairs.append((torch.ones(2, 0), torch.ones(1)))
    binary = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
    cases = [(each, *pair) for each in binary for pair in pairs]
    cases += [
        (each, *pair) for each in (aten.maximum.default, aten.minimum.default) for pair in pairs
    ]
    for x in (torch.randn(2, 3, 19), ODD):
        cases += [(each, x, y) for each in (*binary, aten.rsub.Scalar) for y in (0.1, 3, 0)]
        cases += [
            (aten.clamp.default, x, *ends) for ends in ((-1, 0.3), (0.1,), (None, 0), (1, -1))
        ]
        cases += [(aten.neg.default, x), (aten.relu.default, x), (aten.pow.Tensor_Scalar, x, 2)]
    for operator, *args in cases:
        wanted = operator(*args)
        found = pointwise.STAND_INS[operator](*args)
        torch.testing.assert_close(found, wanted, atol=0, rtol=0, equal_nan=True)
    x = torch.randn(2, 19)
    wanted = (x * x).clamp(max=1)
    assert pointwise.IN_PLACE[aten.mul_.Tensor](x, x) is x
    assert pointwise.IN_PLACE[aten.clamp_.default](x, None, 1) is x and x.equal(wanted)


def check_activation_functions(_):
    aten = torch.ops.aten
    sizes = torch.cat([torch.logspace(-20, 1.9, 999), torch.linspace(0, 9, 999), ODD[:1]])
    x = torch.cat([sizes, -sizes])
    for operator in (aten.sigmoid.default, aten.silu.default, aten.tanh.default):
        found = pointwise.STAND_INS[operator](x)
        close(found, operator(x.double()), atol=0, rtol=5e-7, equal_nan=True)
    for kind in ("none", "tanh"):
        found = pointwise.STAND_INS[aten.gelu.default](x, approximate=kind)
        close(found, F.gelu(x.double(), approximate=kind), atol=3e-7, rtol=2e-7, equal_nan=True)
    for operator in (aten.sigmoid.default, aten.tanh.default):
        close(pointwise.STAND_INS[operator](ODD), operator(ODD), equal_nan=True)


def test_what_the_pointwise_kernels_leave_to_pytorch():
    aten, x = torch.ops.aten, torch.ones(3, 3)
    multiply, add = (pointwise.STAND_INS[each] for each in (aten.mul.Tensor, aten.add.Tensor))
    others = x.T, x.double(), x.long(), x[:2], x.to_sparse(), torch.ones(1, 1, 1, 1, 1), 1j
    found = [multiply(x, other) for other in others] + [add(x, x, alpha=2)]
    found += [pointwise.STAND_INS[aten.pow.Tensor_Scalar](x, 3)]
    found += [pointwise.STAND_INS[aten.clamp.default](x.long(), 0, 1)]
    found += [pointwise.IN_PLACE[aten.mul_.Tensor](*pair) for pair in ((x, x[0]), (x[0], x + 1))]
    assert all(each is NotImplemented for each in found)


def check_indices_out_of_range(_):
    x, cache = torch.ones(1, 1, 1, 4), torch.ones(1, 1, 3, 4)
    for index in (torch.tensor([[3]]), torch.tensor([[-1]])):
        with pytest.raises(IndexError):
            packed.embedding_c(index, packed_copy(torch.ones(3, 4)))
        with pytest.raises(IndexError):
            store.store_c(x, x, CachedKV(cache, cache, ZERO), index)
        with pytest.raises(IndexError):
            store.store_c(x, x, CachedKV(cache, cache, index), ZERO)
        with pytest.raises(IndexError):
            mask = tree_mask(Rule(), RingBuffer(0, 3), [Tree(0)], [1], [0])
            attention.tree_attention_c(x, CachedKV(cache, cache, index), mask)
        with pytest.raises(IndexError):
            copies.pick_c(cache[0], index)


def check_top_k_as_arrays(_):
    for vocabulary in (3, 70, 1000):
        logits = torch.randn(2, 3, vocabulary)
        close([*map(torch.tensor, top_k.top_k_arrays(logits, 8))], [*top_k.top_k(logits, 8)])


def check_the_drafters_tables(_):
    """Few buckets and more tokens than an entry holds, so that both kinds of eviction happen."""
    draw, first = np.random.default_rng(0), evidence.Evidence()
    arrays = first.tables.keys, first.tables.counts, first.tables.tokens, first.tables.probs
    noise = list(draw.gumbel(size=(2, 38)).astype(np.float32))
    ours, reference = (
        tables.View(
            tables.Tables(first.tables.sources, *(each[:7].copy() for each in arrays)),
            *(3, first.weights.copy(), 38, noise, 0.8),
        )
        for _ in range(2)
    )
    for step in range(40):
        context, rows = draw.integers(-1, 2, 8).tolist(), int(draw.integers(1, 12))
        found = tables.grow_c(ours, context, rows, step % 5)
        wanted = tables.grow(reference, context, rows, step % 5)
        close(found.chances, wanted.chances)
        assert (found.parents, found.depths) == (wanted.parents, wanted.depths)
        assert (found.contexts == wanted.contexts).all()
        tokens = np.array([draw.permutation(40)[:9] for _ in found.parents])
        probs = draw.dirichlet([0.5] * 9, len(tokens)).astype(np.float32)
        path = [0, 1][: len(tokens)]
        seen = found.contexts, tokens, probs
        tables.absorb_c(ours, *seen, path, [step % 3, 1][: len(path)])
        tables.absorb(reference, *seen, path, [step % 3, 1][: len(path)])
        if step % 4 == 0:
            tables.record_c(ours, tables.DRAFT, *seen)
            tables.record(reference, tables.DRAFT, *seen)
        ours.tables.clock = reference.tables.clock = step + 2
        close(ours.weights, reference.weights)
        close(vars(ours.tables), vars(reference.tables))
    assert ours.tables.keys.all() and (ours.weights[0] != first.weights[0]).any()


CHECKS = [function for name, function in list(globals().items()) if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS)
@torch.no_grad()
def test_a_kernel_against_its_reference(variant, check, monkeypatch):
    monkeypatch.setattr(launch.threads, "count", lambda: 2)
    torch.manual_seed(0)
    check(variant)


@pytest.mark.slow
def test_under_the_address_sanitizer():
    asked = subprocess.run(["cc", "-print-file-name=libasan.so"], capture_output=True, text=True)
    runtime = Path(asked.stdout.strip())
    if not runtime.exists():
        pytest.skip("this needs GCC's address sanitizer")
    env = {"LD_PRELOAD": str(runtime), "ASAN_OPTIONS": "detect_leaks=0", "CC": "cc"}
    env["PYTHONPATH"] = str(ROOT)
    assert run(__file__, env=env).stdout.split() == build.runnable_variants()


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "layout, streaming, dtype",
    [
        ("standard", None, torch.bfloat16),
        ("cla", Streaming(2, 9), torch.float32),
        ("yoco", None, torch.float16),
        ("sliding", None, torch.bfloat16),
        ("lckv", None, torch.bfloat16),
        ("cla", Streaming(2, 9), "int8"),
        ("lckv", None, "int4"),
    ],
)
def test_logits_are_the_same_bit_for_bit(variant, layout, streaming, dtype, monkeypatch):
    model = tiny_model(vocab_size=70, hidden_size=72, **LAYOUTS[layout])
    if isinstance(dtype, str):
        tune(quantize(model, dtype), cache="int8")
    else:
        tune(model.to(dtype))
    prompts = [[1, 2, 3] * 9, [5], [7, 8, 7, 8, 9]]
    scores, seen = Sampler.scores, {}

    def watched(self, logits, paths):
        seen[(*self.text, *paths[0])] = logits.tolist()
        return scores(self, logits, paths)

    def sampled_from(drafter, batch=1, threads=1, chunk=256):
        seen.clear()
        monkeypatch.setattr(launch.threads, "count", lambda: threads)
        chunk = 256 if model.config.layout.spans else chunk  # there it changes the passes
        Decoder(model, None, drafter, batch, streaming, Prefill(chunk)).generate(
            prompts, Sampling(14)
        )
        return dict(seen)

    monkeypatch.setattr(Sampler, "scores", watched)
    plain = sampled_from(Drafter())
    text = max(plain, key=len)
    assert len(plain) == 3 * 14
    assert sampled_from(Drafter(), batch=3, chunk=5) == plain
    assert sampled_from(Lookahead(5, 4, 5), batch=2) == plain
    assert sampled_from(Adaptive(9)) == plain
    assert sampled_from(Oracle(text), threads=3 if os.cpu_count() > 3 else 2) == plain


if __name__ == "__main__":
    # The sanitizer guards the heap, and not the pages that big_zeros maps.
    packed.big_zeros = rounding.big_zeros = lambda shape, dtype, _: torch.zeros(shape, dtype=dtype)
    launch.threads.count = lambda: 2
    torch.set_grad_enabled(False)
    for name in build.runnable_variants():
        library = ctypes.CDLL(build.build(name, SANITIZED))
        build.library = lambda library=library: library
        for check in CHECKS:
            check(name)
        print(name)
