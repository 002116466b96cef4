"""Outputs that must replace nothing, not even a file that appears while they are being made."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanolook.errors import UserError, require
from nanolook.storage.files import scratch_file, sync
from nanolook.storage.paths import making
from nanolook.storage.scratch import PREFIX, remove_abandoned, scratch_folder

_CONTENTS = "contents"  # the name of a new folder's scratch folder


@contextmanager
def creating(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` once it is complete."""
    path = path.resolve()
    with scratch_file(path, private) as partial:
        yield partial
        sync(partial)
        try:
            _add(partial, path)
        except FileExistsError:
            raise set_aside(partial, path, path) from None


def require_new_folder(path: Path) -> None:
    """What a killed `creating_folder` has left there does not count."""
    _undo_killed_runs(path)
    require(_is_free(path), f"{path} is in use; name a new folder")


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files go into the absent or empty `path` at the end.

    The folder itself is not renamed, since `path` may be a mount point or a shell's working folder.
    """
    _undo_killed_runs(path)
    home = path.parent if path.is_file() else path
    with making(home), scratch_folder(home, _CONTENTS) as scratch:
        yield scratch
        try:
            _add_all(scratch, path)
        except FileExistsError:
            raise set_aside(scratch, path, path) from None


def set_aside(result: Path, path: Path, obstacle: Path) -> UserError:
    """Keeps finished work that cannot go to `path`, and returns the error that says where."""
    path = path.resolve()
    name = f"{path.stem}-{secrets.token_hex(4)}{path.suffix}"
    try:
        kept = result.rename(path.with_name(name))
    except OSError:  # `path` is a mount point, or the folder above it cannot be written
        kept = result.rename(path / name)
    return UserError(f"{obstacle} was taken meanwhile and is untouched; the result is in {kept}")


def _undo_killed_runs(folder: Path) -> None:
    remove_abandoned(folder, _CONTENTS, undo=lambda scratch: _withdraw(scratch, folder))


def _is_free(path: Path) -> bool:
    if not path.is_dir():
        return not os.path.lexists(path)
    return all(name.startswith(PREFIX) for name in os.listdir(path))


def _add(file: Path, path: Path) -> None:
    """Unlike a rename, a hard link fails if its name is taken."""
    try:
        os.link(file, path)
    except OSError:
        if os.path.lexists(path):
            raise FileExistsError from None
        file.rename(path)  # this file system has no hard links


def _add_all(scratch: Path, folder: Path) -> None:
    if not _is_free(folder):
        raise FileExistsError
    try:
        for file in sorted(scratch.iterdir()):
            _add(file, folder / file.name)
    finally:
        _withdraw(scratch, folder)


def _withdraw(scratch: Path, folder: Path) -> None:
    """If only some of the scratch folder's files were added, takes those out again."""
    pairs = [(file, folder / file.name) for file in scratch.iterdir()]
    added = [path for file, path in pairs if path.exists() and path.samefile(file)]
    if len(added) < len(pairs):
        for path in added:
            path.unlink()
