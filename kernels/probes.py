"""The inputs on which a kernel must match its reference implementation (runtime/agreement.py).

Each probe calls one implementation, and yields its results and their gradients. The inputs are
meant to show an edit: magnitudes run from tiny to huge, each axis is long in one case, and every
branch of the reference is taken. On a GPU each new width or head size costs a Triton build, so
there are few of those.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from nanolook.kernels.attention import tree_attention
from nanolook.kernels.cross_entropy import IGNORE, SoftTargets
from nanolook.kernels.kv import KV, CachedKV, cell_width, to_cells
from nanolook.kernels.mask import Mask, RingBuffer, Rule, TextMask, TreeMask
from nanolook.kernels.quantized_weight import GROUP, PANEL, Quantized
from nanolook.kernels.runtime.agreement import Site
from nanolook.kernels.runtime.jit import cdiv

Function = Callable[..., Any]
MAGNITUDES = 2.0**-20, 2.0**-8, 1.0, 8.0, 2.0**16  # one for each sequence of a batch
LONG = 4100  # tokens
WIDE = 4100  # features
CHUNK = 300  # queries
PREFIX = 33_000  # keys
NARROW = 12
VOCABULARY = 1 << 16
FAR = 1_000_000  # a position


class Inputs:
    """The same numbers every time, from a generator of their own."""

    def __init__(self, site: Site) -> None:
        self.device = site.device
        self.long = 3 if site.is_interpreted else LONG
        self.chunk = NARROW if site.is_interpreted else CHUNK
        self.prefix = CHUNK if site.is_interpreted else PREFIX
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32).to(self.device)

    def batch(self, *shape: int) -> Tensor:
        """[len(MAGNITUDES), *shape]."""
        return torch.stack([size * self.normal(*shape) for size in MAGNITUDES])

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator).to(self.device)

    def results(self, function: Function, *tensors: Tensor) -> Iterator[Tensor]:
        """As in decoding, and then as in training, with the gradient for each of the tensors."""
        with torch.no_grad():
            outputs = _as_tuple(function(*tensors))
        yield from (*outputs, *tensors)  # an edit may write to its arguments
        leaves = [each.clone().requires_grad_() for each in tensors]
        outputs = _as_tuple(function(*leaves))
        yield from (each.detach() for each in outputs)
        total = torch.stack([(each * self.normal(*each.shape)).sum() for each in outputs]).sum()
        yield from torch.autograd.grad(total, leaves)


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def quantize(function: Function, site: Site) -> Iterator[Tensor]:
    """The numbers have few digits, so that sums are exact and a near tie falls the same way."""
    make = Inputs(site)
    for bits, size in product((4, 8), MAGNITUDES):
        matrix = size * (10 * make.normal(PANEL + 3, 2 * GROUP + 5)).round()
        matrix[0] = 0
        input_scales = make.normal(3, GROUP).sign().clamp(min=0).exp2()
        with torch.no_grad():
            words, scales, _ = function(matrix, bits, input_scales)
        yield from (words, scales.view(torch.int16))


def _quantized(
    make: Inputs, outputs: int, inputs: int, bits: int, input_bits: int = 8
) -> Quantized:
    shape = cdiv(outputs, PANEL), cdiv(inputs, GROUP)
    words = torch.empty(*shape, bits, PANEL, dtype=torch.int32)
    words.random_(-(2**31), 2**31, generator=make.generator)
    parts = [words, make.normal(*shape, PANEL).bfloat16(), make.normal(shape[1], GROUP).exp()]
    return Quantized(parts, torch.Size([outputs, inputs]), torch.float32, input_bits)


def quantized_linear(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    shapes = (2, NARROW, WIDE), (2, WIDE, NARROW), (make.chunk, NARROW, NARROW)
    for bits, (tokens, outputs, inputs) in product(((4, 8), (8, 8), (8, 16)), shapes):
        weight = _quantized(make, outputs, inputs, *bits)
        bias = make.normal(outputs) if outputs == WIDE else None
        with torch.no_grad():
            out = function(make.batch(tokens, inputs), weight, bias)
        yield out


def quantized_embedding(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    for bits, (tokens, width) in product((4, 8), ((WIDE, NARROW), (NARROW, WIDE))):
        with torch.no_grad():
            out = function(make.shuffled(tokens).view(2, -1), _quantized(make, tokens, width, bits))
        yield out


def rms_norm(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    gains = make.normal(WIDE) * make.normal(WIDE).mul(3).exp()
    yield from make.results(lambda x, w: function(x, w, 1e-12), make.batch(2, WIDE), gains)
    x, delta = (make.batch(make.long, NARROW) for _ in range(2))
    yield from make.results(lambda x, w, d: function(x, w, 1e-5, d), x, make.normal(NARROW), delta)


def swiglu(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    for shape in (2, WIDE), (make.long, NARROW):
        yield from make.results(function, make.batch(*shape), make.batch(*shape).flip(0))


def rope(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    for tokens, heads, size in (2, 40, 132), (make.long, 1, NARROW):
        cos, sin = 1.1 * make.normal(2, 1, tokens, 1, size // 2)
        cos_sin = torch.cat([cos, cos, -sin, sin], dim=3).view(1, tokens, 2, size)
        x = make.batch(tokens, heads, size)
        yield from make.results(lambda x, cos_sin=cos_sin: function(x, cos_sin), x)


def store(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    batch = len(MAGNITUDES)
    shapes = (2, 40, 132), (make.long, 1, NARROW)
    for dtype, (tokens, heads, size) in product((torch.float32, torch.int8), shapes):
        shape = batch, heads, tokens + 3, cell_width(size, dtype)
        keys, values = (torch.zeros(shape, dtype=dtype, device=make.device) for _ in range(2))
        kv = CachedKV(keys, values, make.shuffled(batch)[:, None])
        cells = torch.stack([make.shuffled(tokens + 3)[:tokens] for _ in range(batch)])
        with torch.no_grad():
            function(make.batch(tokens, heads, size), make.batch(tokens, heads, size), kv, cells)
        yield from (keys, values)


def pick(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    for tokens, width in (3, WIDE), (make.long, NARROW):
        rows = torch.stack([make.shuffled(tokens)[1:] for _ in MAGNITUDES])
        yield from make.results(lambda x, r=rows: function(x, r), make.batch(tokens, width))


def scatter(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    for tokens, width in (3, WIDE), (make.long, NARROW):
        rows = torch.stack([make.shuffled(tokens)[1:] for _ in MAGNITUDES])
        out = make.batch(tokens, width)
        with torch.no_grad():
            function(out, make.batch(tokens - 1, width), rows)
        yield out


def interleave(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    for tokens, width in (2, WIDE), (make.long, NARROW):
        parts = [make.batch(count, width) for count in (tokens, tokens, tokens - 1)]
        yield from make.results(lambda *parts: function(list(parts)), *parts)


def top_k(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    for k, vocabulary in (20, NARROW), (40, VOCABULARY):
        ranks = make.shuffled(vocabulary).float() / vocabulary  # no two logits are equal
        with torch.no_grad():
            results = function(torch.stack([size * ranks[None] for size in MAGNITUDES]), k)
        yield from results


def _loss_inputs(make: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    """Hidden states [B, T, V], and the weight of a head that only scales them."""
    for size in MAGNITUDES:
        yield size * make.normal(2, 3, WIDE), make.normal(WIDE)
    yield make.normal(1, make.long, NARROW), make.normal(NARROW)


def head_loss(function: Function, site: Site) -> Iterator[Tensor]:
    def loss(targets: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
        return function(weight.mul, hidden, targets, len(weight))

    make = Inputs(site)
    for hidden, weight in _loss_inputs(make):
        targets = make.normal(*hidden.shape).argmax(2)
        targets[0, :2] = make.integers([IGNORE, 0])
        yield from make.results(partial(loss, targets), hidden, weight)


def head_kl(function: Function, site: Site) -> Iterator[Tensor]:
    def loss(teacher: SoftTargets, hidden: Tensor, weight: Tensor) -> Tensor:
        return function(weight.mul, hidden, teacher, len(weight))

    make = Inputs(site)
    for hidden, weight in _loss_inputs(make):
        teacher = SoftTargets(torch.neg, make.normal(*hidden.shape) * (3 + hidden.std()))
        yield from make.results(partial(loss, teacher), hidden, weight)


def _heads(make: Inputs, queries: int, keys: int, heads: int, size: int) -> list[Tensor]:
    """q, k and v for two sequences, with two K/V heads. The second has tiny q, and huge k and v."""
    q = 2 * make.normal(2, queries, heads, size)
    k, v = make.normal(2, 2, 2, keys, size)
    q[1] /= MAGNITUDES[-1]
    k[1] *= MAGNITUDES[-1]
    v[1] *= MAGNITUDES[-1]
    return [q, k, v]


def _text_attention(function: Function, make: Inputs) -> Iterator[Tensor]:
    def attend(mask: TextMask, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return function(q, (k, v), mask)

    keys = 7
    cases = [(0, keys, 1), (0, 1, 1), (5, 1, 1), (1, 3, 2)]  # start, queries, stride
    for nodiag, window in (False, None), (True, None), (False, 3), (True, 3):
        for start, queries, stride in cases:
            mask = TextMask(start, queries, keys, nodiag, window, torch.device(make.device), stride)
            q, k, v = _heads(make, queries, keys, heads=40, size=NARROW)
            if start or queries > 1:
                yield from make.results(partial(attend, mask), q, k, v)
            else:  # a query that sees one key has no gradient but rounding errors
                yield attend(mask, q, k, v)
    for queries, keys, magnitude in (7, 7, MAGNITUDES[-1]), (CHUNK, CHUNK, 1), (1, make.prefix, 1):
        mask = TextMask(keys - queries, queries, keys, False, None, torch.device(make.device))
        q, k, v = _heads(make, queries, keys, heads=2, size=4)
        yield attend(mask, magnitude * q, k, v)


def _tree(make: Inputs, rule: Rule, ring: RingBuffer, length: int, chain: int) -> TreeMask:
    """A root with two branches: one of two nodes, and one of `chain` nodes."""
    nodes = 3 + chain
    lengths = make.integers([[length], [length // 2]])
    positions = lengths + make.integers([0, 1, 2, *range(1, chain + 1)])
    enter = make.integers([list(range(nodes))] * 2)
    leave = make.integers([[nodes, 3, 3] + [nodes] * chain] * 2)
    return TreeMask(rule, ring, lengths, positions, enter, leave, positions, enter)


def attention(function: Function, site: Site) -> Iterator[Tensor]:
    make = Inputs(site)
    short = Rule(), RingBuffer(0, 10)
    long = Rule(), RingBuffer(0, make.prefix + 5)
    sliding = Rule(reach=make.chunk - 9), RingBuffer(0, make.chunk + 10)
    streamed = Rule(nodiag=True, reach=9, sink=3), RingBuffer(3, 20)
    cases = [  # a mask, query heads, head size, and the queries' magnitude
        (_tree(make, *short, length=5, chain=2), 4, 4, 1),
        (_tree(make, *short, length=5, chain=2), 4, 4, MAGNITUDES[-1]),
        (_tree(make, *long, length=make.prefix, chain=2), 4, 4, 1),
        (_tree(make, *streamed, length=1, chain=2), 40, 72, 1),
        (_tree(make, *streamed, length=FAR, chain=2), 40, 72, 1),
        (_tree(make, *sliding, length=5, chain=make.chunk), 2, NARROW, 1),
    ]
    for number, (mask, heads, size, magnitude) in enumerate(cases):
        q, k, v = _heads(make, mask.enter.shape[1], mask.ring.size, heads, size)
        q_sink = q.flip(3) if mask.rule.sink else None
        runs = [slice(1, 2), slice(0, 1)] if number % 2 else []  # the host may not know the slots
        k, v = (to_cells(each, torch.int8 if number in (0, 4) else each.dtype) for each in (k, v))
        kv = CachedKV(k.flip(0), v.flip(0), make.integers([[1], [0]]), runs=runs)
        with torch.no_grad():
            out = function(magnitude * q, kv, mask, q_sink)
        yield out
    yield from replace(kv, runs=[slice(0, 2)])  # as attention that is written by hand reads them
    yield from _text_attention(function, make)


def textbook_attention(q: Tensor, kv: KV, mask: Mask, q_sink: Tensor | None = None) -> Tensor:
    """When `tree_attention` and causal.py differ on plain text, this tells which was edited."""
    if not isinstance(mask, TextMask):
        return tree_attention(q, kv, mask, q_sink)
    keys, values = (each.double().repeat_interleave(q.shape[2] // each.shape[1], 1) for each in kv)
    here = mask.start + mask.stride * torch.arange(mask.queries)
    distance = here[:, None] - torch.arange(mask.keys)
    visible = (distance >= mask.nodiag) & (distance < (mask.window or FAR))
    scores = q.double().transpose(1, 2) @ keys.mT / q.shape[3] ** 0.5
    weights = scores.masked_fill(~visible, -1e30).softmax(3) * visible
    return (weights @ values).transpose(1, 2).float()
