"""Builds every kernel for a GPU that is not here, as its real launcher would call it.

Usage: compile_kernels.py ARCH DTYPE... It has a process of its own, with the interpreter off.
"""

import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).parent.parent))
from nanolook.kernels import attention, cross_entropy, rmsnorm, rope, store, swiglu

ARCH = int(sys.argv[1])
driver = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", ARCH, 32),
)
triton.runtime.driver.set_active(driver)


def build(dtype, kernel, *args, **options):
    built = kernel.run(*args, grid=(1,), warmup=True, **options)
    found = {"kernel": f"{kernel.module}.{kernel.__name__}", "dtype": dtype}
    print(json.dumps(found | {"shared": built.metadata.shared, "size": len(built.kernel)}))


def build_all(dtype):
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(build, dtype, kernel)
    new = partial(torch.zeros, dtype=getattr(torch, dtype))
    x, weight, heads = new(2, 4096), new(4096), new(1, 2, 32, 128)
    cos_sin = torch.zeros(1, 2, 2, 128)
    for delta in (None, x):
        rmsnorm.forward(x, weight, 1e-5, delta)
        rmsnorm.backward(x, weight, torch.zeros(2), x, delta)
    swiglu.forward(x, x)
    swiglu.backward(x, x, x)
    rope.rope_triton(heads, cos_sin)
    slots = torch.zeros(1, 1).long()
    int8 = partial(torch.zeros, dtype=torch.int8)
    has_int8 = dtype == {80: "float32", 86: "float16", 90: "bfloat16"}[ARCH]  # which saves builds
    cache = int8(2, 1, 32, 4, 130) if has_int8 else new(2, 1, 32, 4, 128)
    store.forward(heads, heads, *cache, slots, torch.zeros(1, 2).long())
    cross_entropy.chunk_losses_triton(new(2, 32000), torch.zeros(2).long())
    # The largest tiles with every rule on, and the smallest with none.
    for nodes, size, cache, rule in (
        (256, 128, new(1, 2, 2048, 128), (True, 999, 4, 4)),
        (256, 256, new(1, 2, 2048, 256), (True, 999, 4, 4)),
        (
            1,
            32,
            int8(1, 2, 64, 34) if has_int8 else new(1, 2, 64, 32),
            (False, attention.NO_LIMIT, 0, 0),
        ),
    ):
        q = new(1, nodes, 8, size)
        attention.forward(q, q, cache, cache, slots, [torch.zeros(1, nodes).long()] * 6, *rule)


for dtype in sys.argv[2:]:
    build_all(dtype)
