import pytest
from helpers import json_lines, run

from nanolook.kernels import attention, cross_entropy, rmsnorm, rope, store, swiglu
from nanolook.kernels.runtime.jit import Kernel

# For one block: an A100, an RTX 3090 or 4090, and an H100.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
DTYPES = "bfloat16", "float16", "float32"


@pytest.mark.one_in(3)
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_kernel_builds_and_fits(arch):
    pytest.importorskip("triton")
    done = run("tests/compile_kernels.py", arch, *DTYPES, env={"TRITON_INTERPRET": "0"})
    built = json_lines(done.stdout)
    assert {(each["dtype"], each["kernel"]) for each in built} == {
        (dtype, f"{module.__name__}.{name}")
        for dtype in DTYPES
        for module in (attention, cross_entropy, rmsnorm, rope, store, swiglu)
        for name, value in vars(module).items()
        if isinstance(value, Kernel)
    }
    assert all(each["size"] and each["shared"] <= SHARED_MEMORY[arch] for each in built)
