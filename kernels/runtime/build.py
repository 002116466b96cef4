"""Builds the C kernels with the system's compiler, once for each source, set of flags and chip."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from nanolook.errors import first_line, notice_once, require
from nanolook.storage.files import sync
from nanolook.storage.locks import locked
from nanolook.storage.scratch import scratch_folder

SOURCES = Path(__file__).parents[1]
# No fused or reordered arithmetic but what the source spells out: see vector.h.
FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC")
# Best first. Each has the features that it needs, as PyTorch names them, and their flags.
AVX2 = {"avx2": "-mavx2", "fma3": "-mfma", "f16c": "-mf16c"}
AVX512 = AVX2 | {f"avx512_{part}": f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")}
VNNI = AVX512 | {"avx512_vnni": "-mavx512vnni"}
BFLOAT16 = VNNI | {"avx512_bf16": "-mavx512bf16"}
VARIANTS = {
    "amx": BFLOAT16 | {"amx_tile": "-mamx-tile", "amx_bf16": "-mamx-bf16"},
    "avx512_bf16": BFLOAT16,
    "avx512_vnni": VNNI,
    "avx512": AVX512,
    "avx2": AVX2,
    "arm_dot": {"dot": "-march=armv8.2-a+dotprod"},
    "portable": {},
}
RETRY_AFTER = 24 * 3600  # seconds; a build may have failed only because the disk was full


def runnable_variants() -> list[str]:
    chip = torch.cpu.get_capabilities()
    names = [name for name, features in VARIANTS.items() if all(map(chip.get, features))]
    # A process must ask its system for AMX's registers, and may be refused.
    return [name for name in names if name != "amx" or torch.cpu._init_amx()]


def variants_to_try() -> list[str]:
    """Best first."""
    names = runnable_variants()
    if asked := os.environ.get("NANOLOOK_VARIANT"):
        require(asked in names, f"NANOLOOK_VARIANT is {asked}; this chip runs {', '.join(names)}")
        return [asked]
    # Intel's bfloat16 matmul is four micro-operations, so it gains nothing on two plain ones.
    is_amd = torch.cpu.get_capabilities().get("sse4a")
    return [name for name in names if name != "avx512_bf16" or is_amd]


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanolook"


def _plan(variant: str, more_flags: Sequence[str] = ()) -> tuple[list[str], Path]:
    """The compiler's command, and how the cache's files for it are named."""
    command = [*_compiler(), *FLAGS, *VARIANTS[variant].values(), *more_flags]
    chip = torch.cpu.get_capabilities().get("cpu_name")
    sources = [path.read_bytes() for path in sorted(SOURCES.rglob("*.[ch]"))]
    key = repr((sources, command, chip, platform.machine(), platform.libc_ver()))
    return command, cache_folder() / f"{variant}-{_digest(key.encode())}"


def _library_file(stem: Path, content: bytes) -> Path:
    """A library is named for its contents too, since loading a damaged one can crash Python."""
    return stem.with_suffix(f".{_digest(content)}.so")


def _cached(stem: Path) -> Path | None:
    for path in stem.parent.glob(f"{stem.name}.*.so"):
        with suppress(OSError):
            if path == _library_file(stem, path.read_bytes()):
                return path
    return None


def build(variant: str, more_flags: Sequence[str] = ()) -> Path:
    """The library's file, from the cache if it is there and whole."""
    command, stem = _plan(variant, more_flags)
    if path := _cached(stem):
        return path
    stem.parent.mkdir(parents=True, exist_ok=True)
    with locked(stem.parent, wait=True), scratch_folder(stem.parent, stem.name) as scratch:
        if path := _cached(stem):  # another process has just built it
            return path
        built = scratch / "run.so"
        command += [str(SOURCES / "runtime" / "run.c"), "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, errors="replace")
        sync(built)
        return built.replace(_library_file(stem, built.read_bytes()))


def _failure_mark(variant: str) -> Path:
    """An empty file which says that this compiler cannot build the variant. Another one may."""
    programs = filter(None, map(shutil.which, _compiler()))
    stamps = [(os.path.realpath(each), os.path.getmtime(each)) for each in programs]
    return _plan(variant)[1].with_suffix(f".{_digest(repr(stamps).encode())}.failed")


def _failed_lately(variant: str) -> bool:
    mark = _failure_mark(variant)
    return mark.exists() and time.time() - mark.stat().st_mtime < RETRY_AFTER


def build_best() -> Path:
    """The best variant that the compiler can build: gcc 9 has no bfloat16, and gcc 10 no AMX."""
    *better, last = variants_to_try()
    failures = {}
    for variant in [*(name for name in better if not _failed_lately(name)), last]:
        try:
            path = build(variant)
            break
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            if variant == last:
                raise
            failures[variant] = _cause(error)
    # If nothing builds, nothing is remembered, so that a mended setup works at once.
    for failed, cause in failures.items():
        notice_once(f"note: the C kernels use {variant}, since {failed} did not build ({cause})")
        _failure_mark(failed).touch()
    return path


def _cause(error: Exception) -> str:
    if not isinstance(error, subprocess.CalledProcessError):
        return first_line(error)
    causes = [line for line in error.stderr.splitlines() if "error" in line]
    return causes[0] if causes else f"{error.cmd[0]} gave exit code {error.returncode}"


@cache
def library() -> ctypes.CDLL | None:
    """The C kernels. If they cannot be had, one line says why."""
    try:
        return ctypes.CDLL(str(build_best()))
    # A RuntimeError says that the user has no home folder, as in some containers.
    except (subprocess.CalledProcessError, OSError, RuntimeError) as error:
        cause = _cause(error)
        hint = "they need gcc or clang, as cc or in $CC"
        if not isinstance(error, subprocess.CalledProcessError) and shutil.which(_compiler()[0]):
            hint = "set $XDG_CACHE_HOME to a folder where they can be stored and run"
    notice_once(
        f"note: PyTorch runs in place of the faster C kernels, which could not be built ({cause}); "
        + hint
    )
    return None
