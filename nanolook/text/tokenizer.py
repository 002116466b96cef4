"""Loads a tokenizer of either kind."""

from pathlib import Path

from nanolook.errors import UserError
from nanolook.storage.paths import as_path
from nanolook.text import byte_pairs
from nanolook.text.base import Tokenizer as Tokenizer
from nanolook.text.declared import MAIN_FILES, SIDE_FILES, UNREAD_FILES
from nanolook.text.json_tokenizer import JsonTokenizer
from nanolook.text.piece_tokenizer import PieceTokenizer


def load_tokenizer(path: str | Path) -> Tokenizer | None:
    """From a tokenizer's file, a folder or a hub id. None if the folder has no tokenizer."""
    local = as_path(path)
    if isinstance(path, str) and not local.exists():
        from nanolook.storage.hub import find_folder  # it imports torch, which tokenizing can skip

        local = find_folder(path, weights=False)
    file = local if local.is_file() else _main_file(local) or _file_of_base(local)
    if file is None:
        return None
    return JsonTokenizer(file) if file.suffix == ".json" else PieceTokenizer(file)


def _main_file(folder: Path) -> Path | None:
    for name in MAIN_FILES:
        if (folder / name).exists():
            return folder / name
    if all((folder / name).exists() for name in byte_pairs.FILES):
        return folder / byte_pairs.FILES[0]
    if unread := [file for pattern in UNREAD_FILES for file in folder.glob(pattern)]:
        raise UserError(f"{unread[0]} is not implemented; have transformers save a tokenizer.json")
    return None


def _file_of_base(folder: Path) -> Path | None:
    """An adapter that was saved with no tokenizer uses its base model's."""
    from nanolook.storage.lora import base_folder  # it imports torch too

    base = base_folder(folder, weights=False)
    if base == folder:
        return None
    if stray := [name for name in SIDE_FILES if (folder / name).exists()]:
        raise UserError(f"{folder} has {stray[0]} but no tokenizer; copy the one from {base} there")
    return _main_file(base)
