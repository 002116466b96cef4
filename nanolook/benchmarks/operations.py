"""Each Triton kernel beside the best that PyTorch offers, for bench.py gpu."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from nanolook.benchmarks.report import Row
from nanolook.benchmarks.timing import Call, bandwidth, take_turns
from nanolook.config import ModelConfig
from nanolook.errors import first_line
from nanolook.hardware import pick_dtype
from nanolook.kernels import cross_entropy, rmsnorm, rope, swiglu
from nanolook.kernels.attention import tree_attention, tree_attention_triton
from nanolook.kernels.kv import CachedKV
from nanolook.kernels.mask import RingBuffer, Rule, TreeMask

CALLS_PER_GRAPH = 10


def microseconds(calls: Mapping[str, Call], repeats: int, device: torch.device) -> Row:
    """Each call's time. A GPU replays the calls from a graph, which leaves Python's time out."""
    errors: Row = {}
    ready = {}
    for name, call in calls.items():
        try:
            call()
            if device.type == "cuda":
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    for _ in range(CALLS_PER_GRAPH):
                        call()
                call = graph.replay
            ready[name] = call
        except Exception as error:  # if one call fails, the others are still timed
            errors[f"{name} error"] = first_line(error)
    scale = 1e6 / (CALLS_PER_GRAPH if device.type == "cuda" else 1)
    samples = take_turns(ready, repeats, device)
    return {f"{name} us": scale * median(seconds) for name, seconds in samples.items()} | errors


def compiled(function: Callable[..., Any], args: Namespace) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, backend="aot_eager" if args.small else "inductor")


def forward_and_backward(function: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
    fresh = [x.detach().requires_grad_() if _needs_gradient(x) else x for x in inputs]
    out = function(*fresh)
    outs = out if isinstance(out, tuple) else (out,)
    leaves = [x for x in fresh if _needs_gradient(x)]
    torch.autograd.grad(outs, leaves, [each.detach() for each in outs])


def _needs_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _loss(loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return loss(partial(F.linear, weight=weight), hidden, targets, len(weight))


def kernels(args: Namespace, device: torch.device) -> Iterator[Row]:
    tokens, width, inner, vocabulary = (4, 64, 96, 50) if args.small else (8192, 2048, 5632, 32000)
    dtype = pick_dtype(args.dtype, device)
    new = partial(torch.randn, dtype=dtype, device=device, requires_grad=True)
    x = new(1, tokens, width)
    positions = torch.arange(tokens, device=device)[None]
    gate = new(tokens, inner)
    cos_sin = rope.rotation(positions, ModelConfig(head_dim=64))
    # A case is a kernel, its reference implementation, their inputs, and the bytes they must move.
    cases: dict[str, tuple[Any, Any, tuple[Any, ...], int]] = {
        "rmsnorm": (rmsnorm.rms_norm_triton, rmsnorm.rms_norm,
                    (x, new(width), 1e-5, new(1, tokens, width)), 4 * x.nbytes),
        "swiglu": (swiglu.swiglu_triton, swiglu.swiglu,
                   (gate, new(tokens, inner)), 3 * gate.nbytes),
        "rope": (rope.rope_triton, rope.rope,
                 (new(1, tokens, width // 64, 64), cos_sin), 2 * x.nbytes),
        "cross_entropy": (partial(_loss, partial(cross_entropy.head_loss_chunked, triton=True)),
                          partial(_loss, cross_entropy.head_loss),
                          (x, new(vocabulary, width), positions % vocabulary), 0),
    }  # fmt: skip
    copy_bandwidth = bandwidth(device, copy=True)
    for name, (kernel, reference, inputs, moved) in cases.items():
        functions = {"triton": kernel, "eager": reference, "compiled": compiled(reference, args)}
        if moved:
            calls = {n: partial(f, *inputs) for n, f in functions.items()}
            with torch.no_grad():
                row = microseconds(calls, args.repeats, device)
            seconds = row.get("triton us", float("inf")) / 1e6
            percent = 100 * moved / seconds / copy_bandwidth
            yield {"kernel": name} | row | {"% of copy bandwidth": percent}
        calls = {n: partial(forward_and_backward, f, inputs) for n, f in functions.items()}
        yield {"kernel": f"{name}, with backward"} | microseconds(calls, args.repeats, device)


@torch.no_grad()
def attention(args: Namespace, device: torch.device) -> Iterator[Row]:
    new = partial(torch.randn, dtype=pick_dtype(args.dtype, device), device=device)
    sizes = [(30, 2048, 32, 32, 128), (30, 2048, 32, 4, 64), (1, 2048, 32, 32, 128)]
    for nodes, prefix, heads, kv_heads, head_dim in [(3, 20, 2, 1, 16)] if args.small else sizes:
        cells = prefix + nodes
        q = new(1, nodes, heads, head_dim)
        keys, values = new(2, 1, kv_heads, cells, head_dim)
        depth = torch.arange(nodes, device=device)[None]  # [1, nodes]; the tree is a chain
        lengths = depth[:, :1] + prefix
        leave = torch.full_like(depth, nodes)
        positions = depth + prefix
        ring = RingBuffer(0, cells)
        kv = CachedKV(keys, values, torch.zeros_like(lengths), q.dtype, runs=[slice(0, 1)])
        mask = TreeMask(Rule(), ring, lengths, positions, depth, leave, positions, depth)
        visible = mask.visible[0]
        qkv = (q.transpose(1, 2), keys, values)

        def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor, prefix: int = prefix) -> Tensor:
            return j <= i + prefix

        blocks = create_block_mask(sees, None, None, nodes, cells, device)
        flex: Any = flex_attention if args.small else compiled(flex_attention, args)
        calls: dict[str, Call] = {
            "triton": partial(tree_attention_triton, q, kv, mask),
            "eager": partial(tree_attention, q, kv, mask),
            "compiled": partial(compiled(tree_attention, args), q, kv, mask),
            "masked SDPA": partial(F.scaled_dot_product_attention, *qkv, visible, enable_gqa=True),
            "FlexAttention": partial(flex, *qkv, block_mask=blocks, enable_gqa=True),
        }
        name = f"{nodes} nodes over {prefix}, {heads}/{kv_heads} heads of {head_dim}"
        yield {"shape": name} | microseconds(calls, args.repeats, device)
