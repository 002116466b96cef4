"""Resolves and checks the paths that a user types. Every such path comes through here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nanolook.errors import require


def user_path(name: str | Path) -> Path:
    """Resolves `~` and `missing/..`, so that reading and writing the path reach the same file."""
    require("\0" not in str(name), f"{str(name)!r} holds a NUL character; retype the path")
    path = Path(name)
    if str(path).startswith("~"):
        home = Path(os.path.expanduser(path.parts[0]))
        in_home = home.joinpath(*path.parts[1:])
        if in_home.exists() or not path.exists():  # else its name really starts with ~
            require(home.is_dir(), f"{name}: {path.parts[0]} is no home folder; check the path")
            path = in_home
    for folder in (path, *path.parents):
        # The rest is not resolved, because a link's own name says what kind of file it is.
        if folder.name == ".." and not folder.exists():
            return Path(os.path.realpath(folder), path.relative_to(folder))
    return path


def as_path(name: str | Path) -> Path:
    """Resolves a string. A Path may have been through `user_path`, which must not run twice."""
    return name if isinstance(name, Path) else user_path(name)


def output_file(name: str | Path) -> Path:
    """Checks that the file can be written. Call it before the work whose result goes there."""
    path = user_path(name)
    require(path.is_file() or not path.exists(), f"{path} is not a file; name a file to write")
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    require(not target.is_symlink(), f"{path} is a link that leads to itself; name a file to write")
    folder = next(parent for parent in target.parents if os.path.lexists(parent))
    writable = folder.is_dir() and os.access(folder, os.W_OK)
    require(writable, f"cannot write {path}: {folder} is not a folder that you may write in")
    return path


@contextmanager
def making(folder: Path) -> Iterator[None]:
    """Makes a folder and its parents. At the end, it removes any of those that are still empty."""
    absent = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in absent:
            with suppress(OSError):
                path.rmdir()
