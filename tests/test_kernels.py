"""Each Triton kernel and its reference against float64: on a GPU, or in Triton's interpreter."""

import copy
import gc
import itertools
import random
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, tiny_model
from internals import Stepper, tree_mask
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanolook.config import ModelConfig
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter, Tree
from nanolook.kernels import attention, cross_entropy, linear, rmsnorm, rope, store, swiglu
from nanolook.kernels.causal import sdpa
from nanolook.kernels.fast_paths import FAST_PATHS, TRITON_KERNELS
from nanolook.kernels.kv import CachedKV, from_cells, to_cells
from nanolook.kernels.mask import RingBuffer, Rule
from nanolook.kvcache import Streaming
from nanolook.lookahead import Lookahead
from nanolook.quantizing import quantize

pytest.importorskip("triton")
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


# The interpreter's bfloat16 arithmetic is wrong.
@pytest.fixture(params=["float32", "float16"] + ["bfloat16"] * GPU)
def dtype(request):
    torch.manual_seed(0)
    return getattr(torch, request.param)


def strided(dtype, *shape, last=1):
    """Random, and not contiguous: every axis has gaps, the last one too if asked."""
    whole = torch.randn(*(n + 1 for n in shape[:-1]), (shape[-1] + 3) * last, device=DEVICE)
    return whole.to(dtype)[(*(slice(n) for n in shape[:-1]), slice(0, shape[-1] * last, last))]


def assert_close(found, wanted, dtype):
    assert found.shape == wanted.shape
    error = (found.double() - wanted).abs().max() / wanted.abs().max().clamp(min=1e-9)
    assert error < TOLERANCE[dtype]


def check(functions, reference, inputs, dtype):
    """Outputs, and gradients under random weights."""

    def run(function, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outs = function(*leaves)
        outs = outs if isinstance(outs, tuple) else (outs,)
        torch.manual_seed(1)
        weights = [torch.randn(out.shape, device=DEVICE).to(dtype).to(out.dtype) for out in outs]
        return [*outs, *torch.autograd.grad(outs, leaves, weights)]

    wanted = run(reference, [x.double() for x in inputs])
    for function in functions:
        for found, true in zip(run(function, inputs), wanted, strict=True):
            assert_close(found, true, dtype)


@pytest.mark.parametrize("shape, last", [((1, 1, 5), 1), ((2, 7, 97), 1), ((1, 3, 1100), 2)])
@pytest.mark.parametrize("residual", [False, True])
def test_rms_norm(dtype, shape, last, residual, monkeypatch):
    monkeypatch.setattr(rmsnorm, "BACKWARD_PROGRAMS", 4)  # so that programs take several rows

    def reference(x, weight, delta=0):
        x = x + delta
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight, x

    inputs = [strided(dtype, *shape, last=last), strided(dtype, shape[-1], last=last)]
    inputs += [strided(dtype, *shape)] * residual
    both = rmsnorm.rms_norm_triton, rmsnorm.rms_norm
    check([lambda x, w, *d, f=f: f(x, w, 1e-5, *d) for f in both], reference, inputs, dtype)


@pytest.mark.parametrize("shape, last", [((1, 1, 1), 1), ((2, 3, 97), 2), ((1, 2, 1100), 1)])
def test_swiglu(dtype, shape, last):
    inputs = [strided(dtype, *shape, last=last), strided(dtype, *shape)]
    both = swiglu.swiglu_triton, swiglu.swiglu
    check(both, lambda gate, up: gate / (1 + (-gate).exp()) * up, inputs, dtype)


def rotated(x, positions):
    rates = 10000.0 ** (-torch.arange(0, x.shape[-1], 2, device=DEVICE).double() / x.shape[-1])
    turned = torch.complex(*x.chunk(2, -1)) * (1j * positions[:, :, None, None] * rates).exp()
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize("size, last, sequences", [(6, 1, 1), (80, 2, 2)])
def test_rope(dtype, size, last, sequences):
    positions = torch.randint(50, (sequences, 5), device=DEVICE)
    cos_sin = rope.rotation(positions, ModelConfig(head_dim=size))
    both = [lambda x, f=f: f(x, cos_sin) for f in (rope.rope_triton, rope.rope)]
    check(both, lambda x: rotated(x, positions), [strided(dtype, 2, 5, 3, size, last=last)], dtype)


@pytest.mark.parametrize(
    "rotate, write", [(rope.rope_triton, store.store_triton), (rope.rope, store.store)]
)
def test_rope_and_the_cache_write(dtype, rotate, write):
    k, v = strided(dtype, 2, 3, 3, 10), strided(dtype, 2, 3, 3, 10, last=2)
    cells = torch.tensor([[6, 0, 1], [2, 3, 4]], device=DEVICE)
    slots = torch.tensor([[2, 9], [0, 9]], device=DEVICE)[:, :1]
    cache = torch.zeros(2, 3, 3, 7, 10, dtype=dtype, device=DEVICE)
    cos_sin, wanted = rope.rotation(cells + 9, ModelConfig(head_dim=10)), cache.double()
    write(rotate(k, cos_sin), v, CachedKV(*cache, slots), cells)
    for b, slot in enumerate((2, 0)):
        wanted[0, slot, :, cells[b]] = rotated(k.double(), cells + 9)[b].transpose(0, 1)
        wanted[1, slot, :, cells[b]] = v[b].double().transpose(0, 1)
    assert_close(cache, wanted, dtype)


def test_the_write_to_an_int8_cache(dtype):
    k, v = strided(dtype, 2, 3, 3, 10), strided(dtype, 2, 3, 3, 10, last=2)
    v[0, 0], v[1, 2, 1, 4] = 0, torch.nan
    cells = torch.tensor([[6, 0, 1], [2, 3, 4]], device=DEVICE)
    slots = torch.tensor([[2], [0]], device=DEVICE)
    caches = torch.zeros(2, 2, 3, 3, 7, 12, dtype=torch.int8, device=DEVICE)
    for write, cache in zip((store.store_triton, store.store), caches, strict=True):
        write(k, v, CachedKV(*cache, slots), cells)
    found, wanted = from_cells(caches, torch.float32)
    torch.testing.assert_close(found, wanted, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("vocabulary", [37, 9001])
def test_cross_entropy(dtype, vocabulary, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, DEVICE, 4 * vocabulary)  # chunks of 4 rows
    targets = torch.randint(vocabulary, (2, 5), device=DEVICE)
    targets[0, 1], targets[1, 0] = cross_entropy.IGNORE, vocabulary - 1
    inputs = [strided(dtype, 2, 5, 13), strided(dtype, vocabulary, 13) / 4]
    chunked = cross_entropy.head_loss_chunked
    functions = [
        lambda x, w, loss=loss: loss(lambda x: F.linear(x, w), x, targets, vocabulary)
        for loss in (partial(chunked, triton=True), chunked, cross_entropy.head_loss)
    ]
    check(functions, lambda x, w: F.cross_entropy((x @ w.T).mT, targets), inputs, dtype)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "rule, lengths, nodes, queries, heads, kv_heads, size",
    [
        (Rule(), [300, 3], 21, 12, 6, 2, 32),  # a prefix split over programs; fewer queries
        (Rule(), [0], 1, 1, 1, 1, 128),
        (Rule(), [37], 256, 256, 1, 1, 64),
        (Rule(nodiag=True), [0, 9], 5, 5, 3, 1, 80),  # the first node sees nothing
        (Rule(reach=6), [50, 2], 11, 11, 2, 2, 48),
        (Rule(nodiag=True, reach=0), [4], 3, 3, 2, 1, 32),  # no node sees anything
        (Rule(reach=5, sink=3), [41, 1, 7], 9, 4, 4, 2, 32),
        (Rule(nodiag=True, reach=200, sink=70), [1000], 7, 7, 2, 1, 96),
    ],
)
def test_tree_attention(dtype, rule, lengths, nodes, queries, heads, kv_heads, size):
    draw, batch, trees = random.Random(0), len(lengths), []
    for _ in lengths:
        trees.append(Tree(0))
        for node in range(1, nodes):
            trees[-1].scratch(draw.randrange(max(node - 3, 0), node), 0)
    asked = sorted(draw.sample(range(nodes), queries))
    ring = RingBuffer(
        rule.sink, rule.sink + (max(lengths) if rule.reach is None else rule.reach) + nodes
    )
    q, q_sink = (strided(dtype, batch, queries, heads, size) for _ in range(2))
    text = torch.randn(2, batch, kv_heads, max(lengths) + nodes, size, device=DEVICE).to(dtype)
    cache = strided(dtype, 2, batch + 1, kv_heads, ring.size, size)
    slots = draw.sample(range(batch + 1), batch)
    wanted = torch.zeros_like(q, dtype=torch.float64)
    for b, (tree, length) in enumerate(zip(trees, lengths, strict=True)):
        for index, cell in enumerate(ring.cell(torch.arange(length + nodes)).tolist()):
            cache[:, slots[b], :, cell] = text[:, b, :, index]
        for i, node in enumerate(asked):
            line = [node]
            while line[0]:
                line.insert(0, tree.parents[line[0]])
            past = [*range(length), *(length + each for each in line)]  # by position
            here = len(past) - 1
            near = [
                p
                for p in range(here + 1 - rule.nodiag)
                if p < rule.sink or rule.reach is None or here - p <= rule.reach
            ]
            k, v = (
                text[:, b, :, [past[p] for p in near]]
                .double()
                .repeat_interleave(heads // kv_heads, 1)
            )
            scores = torch.einsum("hd,hsd->hs", q[b, i].double(), k)
            sinks = sum(p < rule.sink for p in near)
            scores[:, :sinks] = torch.einsum("hd,hsd->hs", q_sink[b, i].double(), k[:, :sinks])
            wanted[b, i] = torch.einsum("hs,hsd->hd", (scores / size**0.5).softmax(1), v)

    mask = tree_mask(rule, ring, trees, lengths, asked, DEVICE)
    kv = CachedKV(*cache, torch.tensor(slots, device=DEVICE)[:, None], dtype)
    for function in (attention.tree_attention_triton, attention.tree_attention):
        assert_close(function(q, kv, mask, q_sink if rule.sink else None), wanted, dtype)
    if nodes < 10:
        keys, values = to_cells(cache, torch.int8)
        rounded = replace(kv, keys=keys, values=values)
        args = q, rounded, mask, q_sink if rule.sink else None
        found = attention.tree_attention_triton(*args)
        assert_close(found, attention.tree_attention(*args).double(), dtype)
        assert (found - wanted).norm() <= 0.03 * wanted.norm()


def small(layout):
    passes = {"forward_passes": 1, "backward_passes": 2}
    return tiny_model(num_attention_heads=2, num_key_value_heads=1, **LAYOUTS[layout], **passes).to(
        DEVICE
    )


def loss_and_gradients(model, kernels, autocast=None):
    ids = torch.arange(7, device=DEVICE)[None]
    model.ops.use(kernels)
    model.zero_grad()
    with torch.autocast(DEVICE, autocast, enabled=bool(autocast)):
        loss = model(ids[:, :-1], targets=ids[:, 1:])[0]
    loss.backward()
    return torch.cat([loss[None], *(weight.grad.flatten() for weight in model.parameters())])


@pytest.mark.parametrize("layout", ["standard", "lckv"])
def test_a_model_trains_alike_through_kernels_and_references(layout, dtype):
    model, autocast = small(layout), None if dtype == torch.float32 else dtype
    wanted = loss_and_gradients(model, frozenset()).double()
    assert_close(loss_and_gradients(model, TRITON_KERNELS, autocast), wanted, dtype)


def test_the_kernels_go_through_torch_compile_with_no_graph_break():
    model = small("cla")
    wanted = loss_and_gradients(model, frozenset()).double()
    for block in model.model.layers:
        block.compile(backend="inductor" if GPU else "aot_eager", fullgraph=True)
    assert_close(loss_and_gradients(model, TRITON_KERNELS), wanted, torch.float32)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "layout, streaming", [("yoco", Streaming(2, 3)), ("lckv", None), ("sliding", None)]
)
def test_a_model_decodes_alike_through_kernels_and_graphs(layout, streaming):
    prompts, settings = [[1, 2, 3, 1, 2], [4]], Sampling(5)
    wanted = Decoder(small(layout), streaming=streaming).generate(prompts, settings)
    model = tune(small(layout), ",".join(FAST_PATHS))
    found = Decoder(model, None, Lookahead(2, 2, 1), 2, streaming).generate(prompts, settings)
    assert [done.ids for done in found] == [done.ids for done in wanted]


def test_a_quantized_model_with_an_int8_cache_decodes_through_kernels_and_graphs():
    found, wanted = (
        Decoder(tune(quantize(small("yoco"), "int8"), kernels, "int8"), None, Lookahead(2, 2, 1))
        .generate([[1, 2, 3, 1, 2]], Sampling(4))[0]
        .ids
        for kernels in (",".join(FAST_PATHS), "torch")
    )
    assert found == wanted


@pytest.mark.skipif(not GPU, reason="real graphs need a GPU")
@pytest.mark.parametrize("layout", LAYOUTS)
@torch.inference_mode()
def test_replayed_graphs_give_the_logits_of_plain_pytorch(layout, dtype):
    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    shape |= {"vocab_size": 1000, "initializer_range": 0.02, "attention_bias": True}
    model = tiny_model(**shape, **LAYOUTS[layout]).to(DEVICE, dtype)

    def logits(model):
        draw = random.Random(0)
        stepper = Stepper(model, 32)
        found = [stepper.read(draw.choices(range(1000), k=100), spare=156)]
        for size in [1, 1, 5, 30, 1, 30, 5, 1] * 3:
            tree = Tree.of(draw.sample(range(1000), size), [-1, *(i // 2 for i in range(size - 1))])
            found.append(stepper.step(tree)[0, :size].clone())
            stepper.commit([0, 2][:size])
        return torch.cat(found), stepper

    wanted, _ = logits(copy.deepcopy(model).double())
    found, stepper = logits(tune(model))
    assert_close(found, wanted, dtype)
    assert len(stepper.graphs) == 3 and found.equal(logits(model)[0])


@pytest.mark.skipif(not GPU, reason="only a GPU makes the host wait")
@pytest.mark.parametrize("drafter", [Drafter, Lookahead, partial(Adaptive, 8)])
@pytest.mark.parametrize("how", [{}, {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2}])
def test_a_step_under_graphs_waits_once(drafter, how):
    decoder = Decoder(tune(small("standard")), None, drafter(), 2)
    waits = []
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        decoder.on_step = lambda _: waits.append((len(heard), len(Stepper.of(decoder).graphs)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            decoder.generate([[1, 2, 3], [4]], Sampling(60, **how))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    replayed = [b[0] - a[0] for a, b in itertools.pairwise(waits) if a[1] == b[1]]
    assert max(replayed) == 1


@pytest.mark.skipif(not GPU, reason="a real capture must fail")
def test_graphs_survive_a_failed_capture_and_the_end_of_other_graphs():
    def text(decoder):
        return decoder.generate([[1, 2, 3]], Sampling(8))[0].ids

    kept = Decoder(tune(small("standard")), drafter=Lookahead())
    wanted = text(kept)
    assert text(Decoder(kept.model)) == wanted
    waiting = tune(small("standard"))
    waiting.ops.swiglu = lambda gate, up: F.silu(gate) * up + 0 * gate.sum().item()
    assert text(Decoder(waiting)) == wanted
    gc.collect()
    torch.cuda.empty_cache()
    assert text(kept) == wanted
    assert kept.generate([[1]], Sampling(4, temperature=1)) and torch.rand(1, device=DEVICE) < 1
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device=DEVICE)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


@pytest.mark.skipif(not GPU, reason="real graphs need a GPU")
@pytest.mark.parametrize("layout", ["lckv", "sliding"])
def test_graphs_of_converging_passes_give_the_logits_of_token_by_token(layout, dtype):
    model = tiny_model(hidden_size=64, initializer_range=0.05, **LAYOUTS[layout]).to(DEVICE, dtype)
    texts = [random.Random(seed).choices(range(12), k=96) for seed in range(3)]
    wanted = copy.deepcopy(model).double()(torch.tensor(texts, device=DEVICE), sequential=True)
    stepper = Stepper(tune(model), prefill=Prefill(chunk=32, tolerance=8 * TOLERANCE[dtype]))
    assert_close(torch.stack(stepper.start(96, 3).feed(*texts, all_logits=True)), wanted, dtype)
    assert 3 in [len(each.parts) for each in stepper.graphs.values()]


@pytest.mark.skipif(not GPU, reason="cuDNN needs a GPU")
@pytest.mark.parametrize("length", [192, 512, 704])
def test_masked_attention_has_finite_gradients_in_bfloat16(length):
    q, k, v = 0.1 * torch.randn(3, 1, 2, length, 64, device=DEVICE, dtype=torch.bfloat16)
    q[..., 0] = 1
    k[..., 0] = -1000  # every score is far below zero
    mask = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    sdpa(q.requires_grad_(), k, v, mask).sum().backward()
    assert q.grad.isfinite().all()


@pytest.mark.skipif(GPU or not linear.ONEDNN, reason="for a CPU with oneDNN")
def test_matmuls_through_onednn():
    inputs = [strided(torch.float32, *shape) for shape in [(3, 67, 131), (101, 131), (101,)]]
    assert linear.onednn_is_faster(*inputs[:2])
    check([linear.linear_onednn], F.linear, inputs, torch.float32)


@pytest.mark.parametrize("name", sorted(TRITON_KERNELS))
def test_each_kernel_can_be_chosen_alone(name):
    ops = tune(small("standard"), name).ops
    chosen = {key for key, f in ops.chosen.items() if "triton" in str(f) or "CustomOp" in str(f)}
    names = {"rmsnorm": {"rms_norm"}, "rope": {"rope", "store"}, "cross_entropy": {"head_loss"}}
    assert chosen == names.get(name, {name})


def test_no_diagonal_training_needs_no_mask(monkeypatch):
    original, masks = F.scaled_dot_product_attention, []

    def spy(q, k, v, mask, **how):
        masks.append(mask)
        return original(q, k, v, mask, **how)

    model = small("lckv")
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        loss_and_gradients(model, frozenset(), torch.bfloat16)
    assert masks and all(mask is None for mask in masks)
