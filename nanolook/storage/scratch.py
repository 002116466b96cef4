"""Every output is written in a scratch folder of its own, and is moved into place once it is whole.

The folder is hidden, private and has a random name, so it is nobody else's. Its writer holds a
lock on it, by which the next writer of that output can tell whether it was left by a killed one.
"""

import os
import secrets
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nanolook.errors import UserError
from nanolook.storage.locks import locked

PREFIX = ".nanolook-scratch-"


@contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """Yields an empty folder below `parent`, in which to write the output called `name`."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent, name)
    root = parent / f"{PREFIX}{secrets.token_hex(8)}"
    root.mkdir(0o700)
    try:
        with locked(root):
            (root / name).mkdir()
            yield root / name
    finally:
        shutil.rmtree(root, ignore_errors=True)  # NFS cannot remove it while the lock is open


def remove_abandoned(parent: Path, name: str, undo: Callable[[Path], None] | None = None) -> None:
    """Removes what killed writers of `name` have left. `undo` is shown each scratch folder first.

    Other outputs' folders are left alone, since some mounts hide one machine's locks from the rest.
    """
    for root in parent.glob(f"{PREFIX}*"):
        if os.path.isdir(root / name):  # it is made only once the lock is held
            with suppress(UserError, OSError):
                with locked(root):
                    if undo:
                        undo(root / name)
                shutil.rmtree(root)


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
