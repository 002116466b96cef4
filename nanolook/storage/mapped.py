"""Maps a safetensors file so that each tensor gives back its memory as soon as it is dropped.

The library's own mapping keeps every page that was read until the last tensor goes. Casting or
packing a model would then hold it twice.
"""

import mmap
import weakref
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nanolook.errors import parsing


def map_tensors(path: Path) -> dict[str, Tensor]:
    with parsing(path), safe_open(path, "pt") as stored:  # it checks the file, and reads no numbers
        tensors = {name: stored.get_tensor(name) for name in stored.offset_keys()}
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    # The format allows no gap between tensors, or after them.
    start = len(memory) - sum(tensor.nbytes for tensor in tensors.values())
    for name, tensor in tensors.items():
        if tensor.nbytes:
            own = _part(memory, start, tensor.nbytes)
            tensors[name] = own.view(tensor.dtype).view(tensor.shape)
        start += tensor.nbytes
    return tensors


def _part(memory: mmap.mmap, start: int, nbytes: int) -> Tensor:
    part = torch.frombuffer(memory, dtype=torch.uint8, offset=start, count=nbytes)
    first = start + -start % mmap.PAGESIZE  # only pages that no neighbour shares
    length = (start + nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        storage = part.untyped_storage()
        weakref.finalize(storage, memory.madvise, mmap.MADV_DONTNEED, first, length).atexit = False
    return part
