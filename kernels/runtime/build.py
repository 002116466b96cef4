"""Builds the C kernels with the system's compiler, once for each source, set of flags and chip."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from nanolook.errors import first_line, notice_once, require
from nanolook.storage.files import replacing
from nanolook.storage.locks import locked

SOURCES = Path(__file__).parents[1]
# No fused or reordered arithmetic but what the source spells out: see vector.h.
FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC")
# Best first. Each has the features that it needs, as PyTorch names them, and their flags.
AVX2 = {"avx2": "-mavx2", "fma3": "-mfma", "f16c": "-mf16c"}
AVX512 = AVX2 | {f"avx512_{part}": f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")}
BFLOAT16 = AVX512 | {"avx512_bf16": "-mavx512bf16"}
VARIANTS = {
    "amx": BFLOAT16 | {"amx_tile": "-mamx-tile", "amx_bf16": "-mamx-bf16"},
    "avx512_bf16": BFLOAT16,
    "avx512": AVX512,
    "avx2": AVX2,
    "portable": {},
}


def runnable_variants() -> list[str]:
    chip = torch.cpu.get_capabilities()
    names = [name for name, features in VARIANTS.items() if all(map(chip.get, features))]
    # A process must ask its system for AMX's registers, and may be refused.
    return [name for name in names if name != "amx" or torch.cpu._init_amx()]


def chosen_variant() -> str:
    names = runnable_variants()
    if asked := os.environ.get("NANOLOOK_VARIANT"):
        require(asked in names, f"NANOLOOK_VARIANT is {asked}; this chip runs {', '.join(names)}")
        return asked
    # Intel's bfloat16 matmul is four micro-operations, so it gains nothing on two plain ones.
    if names[0] == "avx512_bf16" and not torch.cpu.get_capabilities()["sse4a"]:  # AMD alone has it
        return names[1]
    return names[0]


def build(variant: str, more_flags: Sequence[str] = ()) -> Path:
    """The library's file, from the cache if it is there."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, *FLAGS, *VARIANTS[variant].values(), *more_flags]
    chip = torch.cpu.get_capabilities()
    sources = [path.read_bytes() for path in sorted(SOURCES.rglob("*.[ch]"))]
    key = repr((sources, command, chip["architecture"], chip["cpu_name"]))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanolook"
    path = folder / f"{variant}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if path.exists():
        return path
    with locked(folder, wait=True):
        if not path.exists():  # or another process has just built it
            with replacing(path) as partial:
                command += [str(SOURCES / "runtime" / "run.c"), "-o", str(partial), "-lm"]
                subprocess.run(command, check=True, capture_output=True, errors="replace")
    return path


@cache
def library() -> ctypes.CDLL | None:
    """The C kernels. If they cannot be had, one line says why."""
    try:
        variant = chosen_variant()
        if variant == "amx":
            with suppress(subprocess.CalledProcessError):  # it needs gcc 11 or clang 12
                return ctypes.CDLL(str(build(variant)))
            variant = "avx512"
        return ctypes.CDLL(str(build(variant)))
    except subprocess.CalledProcessError as error:
        causes = [line for line in error.stderr.splitlines() if "error" in line]
        cause = causes[0] if causes else f"{error.cmd[0]} gave exit code {error.returncode}"
    except OSError as error:
        cause = first_line(error)
    notice_once(
        f"note: PyTorch runs in place of the faster C kernels, which could not be built ({cause}); "
        "they need gcc or clang, as cc or in $CC"
    )
    return None
