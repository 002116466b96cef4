"""Builds every kernel for a GPU that is not here, as its real launcher would call it.

Usage: compile_kernels.py ARCH DTYPE... It has a process of its own, with the interpreter off.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

sys.path.insert(0, str(Path(__file__).parent.parent))
from nanolook.kernels import attention, cross_entropy, rmsnorm, rope, store, swiglu
from nanolook.kernels.jit import Kernel

POINTERS = {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16", "int64": "*i64"}


def build(dtype, kernel, *args, **constants):
    options = {key: constants.pop(key) for key in ("num_warps", "num_stages") if key in constants}
    signature, aligned = {}, {}
    for i, (name, value) in enumerate(zip(kernel.jitted.arg_names, args, strict=False)):
        if torch.is_tensor(value):
            signature[name] = POINTERS[str(value.dtype).removeprefix("torch.")]
        elif isinstance(value, float):
            signature[name] = "fp32"
        elif value == 1:  # a launch makes a constant of it
            constants[name] = 1
        else:
            signature[name] = "i32"
        if torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0):
            aligned[i,] = [["tt.divisibility", 16]]  # which lets loads pipeline, in shared memory
    signature |= dict.fromkeys(constants, "constexpr")
    signature = {name: signature[name] for name in kernel.jitted.arg_names}
    source = ASTSource(kernel.jitted, signature, constants, aligned)
    built = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
    name = f"{kernel.function.__module__}.{kernel.function.__name__}"
    found = {"kernel": name, "shared": built.metadata.shared, "size": len(built.kernel)}
    print(json.dumps(found | {"dtype": dtype}))


def build_all(dtype):
    Kernel.__getitem__ = lambda kernel, grid: partial(build, dtype, kernel)
    new = partial(torch.zeros, dtype=getattr(torch, dtype))
    x, weight, heads = new(2, 4096), new(4096), new(1, 2, 32, 128)
    cos_sin = torch.zeros(1, 2, 2, 128)
    for delta in (None, x):
        rmsnorm.forward(x, weight, 1e-5, delta)
        rmsnorm.backward(x, weight, torch.zeros(2), x, delta)
    swiglu.forward(x, x)
    swiglu.backward(x, x, x)
    rope.rope_triton(heads, cos_sin)
    store.store_triton(heads, heads, *new(2, 1, 32, 4, 128), torch.zeros(1, 2).long())
    cross_entropy.chunk_losses_triton(new(2, 32000), torch.zeros(2).long())
    # The largest tile with every rule on, and the smallest with none.
    for rows, size, slots, rule in (
        (256, 128, 2048, (True, 999, 4, 4)),
        (1, 32, 64, (False, attention.NO_LIMIT, 0, 0)),
    ):
        q, cache = new(1, rows, 8, size), new(1, 2, slots, size)
        attention.forward(q, q, cache, cache, [torch.zeros(1, rows).long()] * 6, *rule)


for dtype in sys.argv[2:]:
    build_all(dtype)
