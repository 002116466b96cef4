"""Building the C kernels, doing without them, and the threads that they run on."""

import ctypes
import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest
import torch
from forks import exit_code, start
from helpers import json_lines

from nanolook import generate
from nanolook.errors import UserError, notice_once
from nanolook.kernels.runtime import build, threads


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the compiler, with an empty cache."""

    def use(script):
        path = tmp_path / "my cc"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("CC", f"'{path}'")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        build.library.cache_clear()
        notice_once.cache_clear()
        return path

    yield use
    build.library.cache_clear()


def writes(text):
    return f'while [ "$1" != -o ]; do shift; done; echo {text} >> "$2"'


@pytest.mark.parametrize("fault", ["absent", "fails", "writes rubbish", "has no cache"])
def test_with_no_build_one_line_says_so_and_pytorch_runs(fault, compiler, trained, capsys):
    flags = ["--ckpt", str(trained), *"--prompt def --max-new-tokens 9 --json".split()]
    generate.main(flags)
    wanted = json_lines(capsys.readouterr().out)[0]["ids"]
    path = compiler("echo 'x.c: error: no' >&2; exit 1" if fault == "fails" else writes("rubbish"))
    if fault == "absent":
        path.unlink()
    if fault == "has no cache":
        path.with_name("cache").touch()
    generate.main(flags)
    out, err = capsys.readouterr()
    (note,) = [line for line in err.splitlines() if line.startswith("note")]
    assert "PyTorch runs" in note and json_lines(out)[0]["ids"] == wanted
    assert ("gcc" in note) == (fault in ("absent", "fails"))


@pytest.mark.parametrize(
    "best, is_amd, unknown, built",
    [
        ("amx", False, "-mamx", ["amx", "avx512_vnni"]),
        ("avx512_bf16", True, "-mavx512bf16", ["avx512_bf16", "avx512_vnni"]),
        (
            "avx512_bf16",
            True,
            "-mavx",
            ["avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"],
        ),
    ],
)
def test_an_old_compiler_builds_the_best_that_it_can(
    compiler, tmp_path, monkeypatch, best, is_amd, unknown, built
):
    chip = dict.fromkeys(build.VARIANTS[best], True) | {"sse4a": is_amd}  # it has no cpu_name
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: chip)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: True)
    monkeypatch.delenv("NANOLOOK_VARIANT", raising=False)
    monkeypatch.setattr(build.ctypes, "CDLL", os.path.basename)
    log = tmp_path / "log"
    compiler(f"""echo >> '{log}'; case "$*" in *{unknown}*) exit 1;; esac; {writes("library")}""")
    for _ in range(2):  # the second start runs no compiler
        build.library.cache_clear()
        assert build.library().startswith(f"{built[-1]}-") and log.read_text() == "\n" * len(built)
    compiler("").unlink()  # as on a cluster's nodes, which share the cache but have no compiler
    assert build.library().startswith(f"{built[-1]}-")
    os.utime(compiler(writes("library")), (0, 0))  # a newer compiler under the same name
    assert build.library().startswith(f"{best}-")


@pytest.mark.parametrize("damaged", [b"", b"libr", b"librarx\n", b"library\n\0"])
def test_a_damaged_library_is_built_again(compiler, damaged):
    compiler(writes("library"))
    build.build("portable").write_bytes(damaged)
    assert build.build("portable").read_text() == "library\n"


@pytest.mark.parametrize("has_flock", [True, False])
def test_two_threads_build_once(compiler, tmp_path, monkeypatch, has_flock):
    def fail(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", fail)
    compiler(f"echo ran >> '{tmp_path}/log'; {writes('half')}; sleep 0.1; {writes('whole')}")
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(lambda name: build.build(name).read_text(), ["portable"] * 2))
    assert texts == ["half\nwhole\n"] * 2 and (tmp_path / "log").read_text() == "ran\n"


@pytest.mark.parametrize("granted, wanted", [(True, "amx"), (False, "avx512_vnni")])
def test_amx_is_chosen_only_if_the_system_grants_it(monkeypatch, granted, wanted):
    chip = dict.fromkeys(build.VARIANTS["amx"], True) | {"sse4a": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: chip)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: granted)
    monkeypatch.delenv("NANOLOOK_VARIANT", raising=False)
    assert build.variants_to_try()[0] == wanted


def test_two_processes_build_once(compiler, tmp_path):
    compiler(f"echo ran >> '{tmp_path}/log'; {writes('half')}; sleep 1; {writes('whole')}")
    script = tmp_path / "script.py"
    script.write_text(
        "from nanolook.kernels.runtime.build import build\n"
        "assert build('portable').read_text().split() == ['half', 'whole']"
    )
    env = {name: os.environ[name] for name in ("CC", "XDG_CACHE_HOME")}
    assert [*map(exit_code, [start(script, env=env) for _ in range(2)])] == [0, 0]
    assert (tmp_path / "log").read_text() == "ran\n"


def test_the_cache_knows_source_flags_and_chip(compiler, tmp_path, monkeypatch):
    compiler(writes("library"))
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "kernels"))
    paths = [build.build("portable"), build.build("portable", ["-g"]), build.build("avx2")]
    assert build.build("portable") == paths[0]
    (build.SOURCES / "runtime" / "vector.h").write_text("")
    paths.append(build.build("portable"))
    chip = {**torch.cpu.get_capabilities(), "cpu_name": "another"}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: chip)
    assert len({*paths, build.build("portable")}) == 5


def test_a_user_with_no_home_folder(compiler, monkeypatch, capsys):
    compiler(writes("built"))
    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert build.library() is None and "set $XDG_CACHE_HOME" in capsys.readouterr().err


def test_a_variant_that_the_chip_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setenv("NANOLOOK_VARIANT", "avx2")
    with pytest.raises(UserError, match="this chip runs portable"):
        build.variants_to_try()[0]


@pytest.mark.parametrize("preloaded, linked, wanted", [(8, 1, 1), (8, 8, 1), (1, 8, 2)])
def test_of_two_openmp_runtimes_the_one_with_the_cores_is_used(
    monkeypatch, preloaded, linked, wanted
):
    """These are the cores that each sees under KMP_AFFINITY, with no pinning, and OMP_PROC_BIND."""

    def runtime(path):
        scope = MagicMock()
        scope.omp_get_num_procs.return_value = linked if path else preloaded
        scope.__getitem__.return_value = 2 if path else 1  # the address of any function
        return scope

    monkeypatch.setattr(ctypes, "CDLL", runtime)
    assert list(threads.openmp.__wrapped__()) == [wanted] * 3


@pytest.mark.parametrize("count", [2, 16, 128])
def test_threads_that_take_a_while_to_wake_are_not_crowded(count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    policy = threads.Threads()
    for _ in range(200):
        policy.record(count, 1e-3, count * 8e-4)
    assert policy.count() == count


@pytest.mark.parametrize("cores", [4.0, 3.5, 2.0])
def test_threads_follow_pytorch_less_those_that_are_crowded(cores, monkeypatch):
    """A clock of our own, and a machine that gives us so many cores for its first 20 s."""
    clock, policy, used = [0.0], threads.Threads(), []
    monkeypatch.setattr(threads.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    for step in range(3000):
        used.append(policy.count())
        clock[0] += 0.01
        policy.record(used[-1], 0.01, 0.01 * min(used[-1], cores if step < 2000 else 4))
    assert used[:2000].count(int(cores)) > 1800 and set(used[2500:]) == {4}
