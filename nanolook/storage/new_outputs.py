"""Outputs that must replace nothing, not even a file that appears while they are being made."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nanolook.errors import UserError, require
from nanolook.storage.files import read_json, scratch_file, sync, write_json
from nanolook.storage.paths import making
from nanolook.storage.scratch import PREFIX, remove_abandoned, scratch_folder

_CONTENTS = "contents"  # the name of a new folder's scratch folder
_STAMPS = "stamps.json"  # beside it: by these, its files are known once they have been moved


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
    """The largest file comes last, so that a folder that has its weights is whole."""
    if not _is_free(folder):
        raise FileExistsError
    files = sorted(filter(Path.is_file, scratch.rglob("*")), key=os.path.getsize)
    stamps = {str(file.relative_to(scratch)): _stamp(file) for file in files}
    write_json(scratch.with_name(_STAMPS), stamps)
    try:
        for name in stamps:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _add(scratch / name, folder / name)
    finally:
        _withdraw(scratch, folder)


def _stamp(path: Path) -> list[int] | None:
    """A link or a rename keeps it, and another file of that name has another."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _withdraw(scratch: Path, folder: Path) -> None:
    """If only some of the scratch folder's files were added, takes those back."""
    listing = scratch.with_name(_STAMPS)
    stamps = read_json(listing) if listing.exists() else {}
    added = [name for name, stamp in stamps.items() if _stamp(folder / name) == stamp]
    if added[-1:] == list(stamps)[-1:]:
        return  # the last one got there, so any other that differs has been edited since
    for name in added:
        if (scratch / name).exists():
            (folder / name).unlink()
        else:
            (folder / name).rename(scratch / name)
    for subfolder in sorted(filter(Path.is_dir, scratch.rglob("*")), reverse=True):
        with suppress(OSError):  # it was not made yet, or it holds somebody else's file
            (folder / subfolder.relative_to(scratch)).rmdir()
