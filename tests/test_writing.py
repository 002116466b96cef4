"""Outputs and locks beside other writers, users' files and kills, and on lesser file systems."""

import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import ROOT, contents

from nanolook.errors import UserError
from nanolook.storage import locks, new_outputs
from nanolook.storage.files import replacing, write_json
from nanolook.storage.locks import locked
from nanolook.storage.new_outputs import creating, creating_folder, require_new_folder
from nanolook.storage.scratch import remove_abandoned

OUT = Path("out")
PRELUDE = """
import fcntl, os, signal, socket
from pathlib import Path
from nanolook.storage import files, locks, new_outputs
OUT = Path("out")
def die(*_): os.killpg(0, signal.SIGKILL)
def fail(*_): raise OSError(38, "not implemented")
"""


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["whole", "no flock or links"])
def system(request, monkeypatch):
    """Returns the code that gives another process the same file system."""
    if request.param == "whole":
        return ""
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    return "fcntl.flock = os.link = fail\n"


def killed(code):
    """Runs code that kills its whole process group. It does not import torch."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    line = [sys.executable, "-c", PRELUDE + code]
    done = subprocess.run(line, env=env, start_new_session=True, capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr


@contextmanager
def two_files(path):
    with creating_folder(path) as scratch:
        (scratch / "b").touch()
        yield scratch / "a"


def text_of(path):
    return (path / "a" if path.is_dir() else path).read_text()


@pytest.mark.parametrize("writing", [replacing, creating, two_files])
def test_two_writers_at_once(system, writing):
    Path("out.partial").write_text("mine")
    try:
        with writing(OUT) as slow:
            slow.write_text("slow")
            with writing(OUT) as quick:
                quick.write_text("quick")
    except UserError as error:
        kept = Path(str(error).split()[-1])
        assert (text_of(OUT), text_of(kept)) == ("quick", "slow") and writing is not replacing
    else:
        assert text_of(OUT) == "slow" and writing is replacing
    assert Path("out.partial").read_text() == "mine" and not list(Path().rglob(".*"))


def test_a_file_in_place_of_the_folder():
    with pytest.raises(UserError) as error:
        OUT.write_text("mine")
        with two_files(OUT) as file:
            file.write_text("ours")
    assert (text_of(OUT), text_of(Path(str(error.value).split()[-1]))) == ("mine", "ours")


@pytest.mark.parametrize("writing", [replacing, creating, two_files])
def test_new_files_follow_the_umask_and_may_have_the_longest_name(writing):
    path = Path("n" * 255)
    before = os.umask(0o027)
    try:
        with writing(path) as file:
            file.write_text("")
    finally:
        os.umask(before)
    assert {each.stat().st_mode & 0o666 for each in Path().rglob("*")} == {0o640}


def test_the_next_writer_clears_up_after_a_killed_one(system):
    killed(system + "os.fsync = die; files.write_json(OUT, 1)")
    assert contents(".")
    write_json(OUT, 2)
    assert contents(".") == {OUT: b"2\n"}


# `at_operation` calls `act` once, just before the file operation of that number.
AT_OPERATION = """
import itertools, sys, threading
files.write_json(Path("0/out"), 0)  # its imports would count as operations
def at_operation(number, act):
    count = itertools.count()
    def hook(event, _):
        is_ours = threading.current_thread() is threading.main_thread()  # not a lease's renewal
        if is_ours and event.startswith(("open", "os.", "fcntl.")) and next(count) == number:
            act()
    sys.addaudithook(hook)
"""


def test_the_next_writer_clears_up_after_a_kill_at_any_moment(system, monkeypatch):
    """Each writer starts on what a killed one has left, so its clearing up is killed too."""
    monkeypatch.setattr(locks, "LEASE", 0.03)
    killed(f"""{system}{AT_OPERATION}
locks.LEASE = {locks.LEASE}
def is_killed(number, set_trap):
    if not os.fork():
        set_trap()
        files.write_json(Path(str(number), "out"), 1)
        os._exit(0)
    return os.wait()[1]
for number in itertools.count():
    is_killed(number, lambda: setattr(os, "fsync", os._exit))
    if not is_killed(number, lambda: at_operation(number, lambda: os._exit(1))):
        die()
""")
    folders = list(Path().iterdir())
    assert len(folders) > 20
    for folder in folders:
        write_json(folder / OUT, 2)
        assert os.listdir(folder) == ["out"], folder


def test_a_second_writer_at_any_moment_harms_nothing(system):
    killed(f"""{system}{AT_OPERATION}
locks.LEASE = 1.0
for number in itertools.count():
    path, rivals = Path(str(number), "out"), []
    at_operation(number, lambda: rivals.append(files.write_json(path, "rival")))
    with files.replacing(path) as file:
        assert file.parents[1].stat().st_mode & 0o077 == 0
        file.write_text("1")
    if not rivals:
        die()
""")
    folders = list(Path().iterdir())
    assert len(folders) > 10
    assert all(os.listdir(folder) == ["out"] for folder in folders)


def test_a_folder_that_is_being_removed_is_not_written_in(monkeypatch):
    doomed = []

    def lock_after_a_rival(folder, wait=False):
        if wait and not doomed:
            with monkeypatch.context() as patch:
                patch.setattr(shutil, "rmtree", doomed.append)  # the rival is slow to remove it
                remove_abandoned(Path(), "out")
        return locked(folder, wait)

    monkeypatch.setattr("nanolook.storage.scratch.locked", lock_after_a_rival)
    with replacing(OUT) as file:
        file.write_text("ours")
        shutil.rmtree(*doomed)
    assert contents(".") == {OUT: b"ours"}


@pytest.mark.parametrize("added", [0, 1, 2, 3])
def test_a_killed_folder_blocks_its_rerun_only_if_it_is_whole(system, added):
    killed(f"""{system}
add, left = new_outputs._add, iter(range({added}))
new_outputs._add = lambda *paths: die() if next(left, None) is None else add(*paths)
with new_outputs.creating_folder(OUT) as scratch:
    (scratch / "sub").mkdir()
    for name, text in (("sub/c", ""), ("b", "1"), ("a", "first")):
        (scratch / name).write_text(text)
    new_outputs._withdraw = die
""")
    if added == 3:
        (OUT / "b").write_text("edited since")
        with pytest.raises(UserError, match="in use"):
            require_new_folder(OUT)
        assert sorted(os.listdir(OUT)) == ["a", "b", "sub"] and text_of(OUT) == "first"
    else:
        assert not (OUT / "a").exists()  # the largest file comes last
        require_new_folder(OUT)
        assert not os.listdir(OUT)


def test_a_file_that_appears_while_a_folder_is_filled(system, monkeypatch):
    add = new_outputs._add
    monkeypatch.setattr(new_outputs, "_add", lambda *paths: add(*paths) or (OUT / "b").touch())
    with pytest.raises(UserError) as error, creating_folder(OUT) as scratch:
        (scratch / "a").mkdir()
        (scratch / "a/a").touch()
        (scratch / "b").write_text("ours")
    kept = Path(str(error.value).split()[-1])
    assert contents(OUT) == {OUT / "b": b""}
    assert contents(kept) == {kept / "a": True, kept / "a/a": b"", kept / "b": b"ours"}


def test_a_kill_leaves_nothing_of_a_private_file(system):
    OUT.write_text("old")
    killed(f"""{system}
os.replace = die
with files.replacing(OUT, private=True) as file:
    file.write_text("secret")
""")
    assert contents(".") == {OUT: b"old"}


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_second_user_is_refused_at_once(monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    OUT.mkdir()
    started = time.monotonic()
    with locked(OUT), pytest.raises(UserError, match="another process"), locked(OUT):
        pass
    with locked(OUT):
        assert time.monotonic() - started < locks.LEASE


@pytest.mark.parametrize("host", [socket.gethostname(), "elsewhere"], ids=["here", "elsewhere"])
def test_without_flock_a_killed_holder_loses_its_lock(monkeypatch, host):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    monkeypatch.setattr(locks, "LEASE", 0.5 if host == "elsewhere" else 600.0)
    OUT.mkdir()
    killed(f"""
fcntl.flock = fail
socket.gethostname = lambda: {host!r}
locks.LEASE = {locks.LEASE}
with locks.locked(OUT):
    die()
""")
    with locked(OUT):
        pass


@pytest.mark.parametrize("wait", [False, True])
def test_without_flock_a_lease_with_no_holder_runs_out(monkeypatch, wait):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    monkeypatch.setattr(locks, "LEASE", 0.03)
    Path(".lease").touch()
    with locked(Path(), wait):
        assert Path(".lease").read_text()
