"""Every output is written in a scratch folder of its own, and is moved into place once it is whole.

The folder is hidden, private and has a random name, so it is nobody else's. Its writer holds a
lock on it, by which the next writer of that output can tell whether it was left by a killed one.
"""

import os
import secrets
import shutil
import subprocess
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nanolook.errors import UserError
from nanolook.storage.locks import locked

PREFIX = ".nanolook-scratch-"


@contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """Yields an empty folder below `parent`, in which to write the output called `name`."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent, name)
    while True:
        root = _new_root(parent, name)
        root.mkdir(0o700)
        with ExitStack() as held:
            # This runs last, since NFS cannot remove a folder while its lock is open.
            held.callback(shutil.rmtree, root, ignore_errors=True)
            with suppress(FileNotFoundError):
                (root / name).mkdir()
                held.enter_context(locked(root, wait=True))
            # Until it was locked, another writer could take it for abandoned.
            if (root / name).exists():
                yield root / name
                return


def remove_abandoned(parent: Path, name: str, undo: Callable[[Path], None] | None = None) -> None:
    """Removes what killed writers of `name` have left. `undo` is shown each scratch folder first.

    Other outputs' folders are left alone, since some mounts hide one machine's locks from the rest.
    """
    for root in parent.glob(f"{_prefix_of(name)}*"):
        with suppress(UserError, OSError):
            with locked(root):
                if undo:
                    undo(root / name)
                # A writer that has only just made it must not get it once the lock is free.
                taken = root.rename(_new_root(parent, name))
            shutil.rmtree(taken)


def _prefix_of(name: str) -> str:
    """A folder's own name tells its output, since a kill can leave it with nothing inside."""
    return f"{PREFIX}{zlib.crc32(os.fsencode(name)):08x}-"


def _new_root(parent: Path, name: str) -> Path:
    return parent / f"{_prefix_of(name)}{secrets.token_hex(8)}"


@contextmanager
def removed_if_killed(scratch: Path) -> Iterator[None]:
    """For a user's text, which should not lie about until the next writer comes.

    A shell waits for a line from this process, and reads the end of its input if this one dies.
    """
    line = ["/bin/sh", "-c", 'read line || command -p rm -rf -- "$0"', str(scratch.parent)]
    watcher = subprocess.Popen(line, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        watcher.communicate(b"\n")
