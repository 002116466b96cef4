"""Reads one file of tensors into memory of their own, so that the file may change afterwards."""

import mmap
import os
import pickle
import re
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nanolook.errors import parsing, require
from nanolook.kernels.runtime.memory import big_zeros

# The keys under which a trainer's pickle may hold the weights.
_TRAINERS_KEYS = ("state_dict", "model_state_dict", "model", "module")


def read_tensors(
    path: Path, only: str = "", in_place: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors whose names match the regex `only`. It keeps none that it has yielded.

    `in_place` leaves those of a safetensors file where they are, for the caller to copy.
    """
    is_pickle = path.suffix != ".safetensors"
    return _unpickle(path, only) if is_pickle else _read_safetensors(path, only, in_place)


def _read_safetensors(path: Path, only: str, in_place: bool) -> Iterator[tuple[str, Tensor]]:
    """The library's tensors point into the file, so only their shapes and dtypes are used.

    Copying them would hold the model twice, since a mapping keeps every page that was read.
    """
    with parsing(path), safe_open(path, "pt") as stored:  # it checks the file, and reads no numbers
        shapes = {name: stored.get_tensor(name).to("meta") for name in stored.offset_keys()}
    with path.open("rb") as file:
        # The format allows no gap between tensors, or after them.
        end = file.seek(0, os.SEEK_END) - sum(each.nbytes for each in shapes.values())
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if in_place else None
        for name, like in shapes.items():
            start = file.seek(end)
            end += like.nbytes
            if not re.search(only, name):
                continue
            if mapping and like.nbytes:
                yield name, _mapped(mapping, start, end).view(like.dtype).view(like.shape)
            else:
                # Unlike malloc's memory, this goes back to the system once it is cast or packed.
                tensor = big_zeros(like.shape, like.dtype, "cpu")
                count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
                require(count == like.nbytes, f"{path} changed while it was read; load it again")
                yield name, tensor


def _mapped(mapping: mmap.mmap, start: int, end: int) -> Tensor:
    """These bytes. The pages that only they use are given back when they are deleted."""
    piece = memoryview(mapping)[start:end]
    first = start + -start % mmap.PAGESIZE
    if (length := end - end % mmap.PAGESIZE - first) > 0:
        weakref.finalize(piece, mapping.madvise, mmap.MADV_DONTNEED, first, length)
    return torch.frombuffer(piece, dtype=torch.uint8)


def _unpickle(path: Path, only: str) -> Iterator[tuple[str, Tensor]]:
    warnings.filterwarnings("ignore", "Detected pickle protocol")  # the load fails if it matters
    with parsing(path):
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=False)
        except pickle.UnpicklingError:  # its message advises running the file's code
            stored = None
    if isinstance(stored, dict):
        inner = (stored[key] for key in _TRAINERS_KEYS if isinstance(stored.get(key), dict))
        stored = next(inner, stored)
    is_plain = isinstance(stored, dict) and all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in stored.items()
    )
    require(is_plain, f"{path} is not a plain set of tensors; fetch it again, or use safetensors")
    for name in list(stored):
        if re.search(only, name):
            yield name, stored.pop(name)
