"""Which device to run on, and whether something fits in it."""

import os
import re

import torch

from nanolook.errors import UserError, require

_AMPERE = 8, 0  # its compute capability


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    known = re.fullmatch("(cpu|cuda)(:(0|[1-9][0-9]?))?", str(name))
    require(known, f"device {name} is not supported; use cpu, cuda or cuda:N")
    if kind == "cuda":
        found = torch.cuda.device_count()
        require(int(index or 0) < found, f"device {name}: PyTorch sees {found} GPUs; use cpu")
        if index:
            torch.cuda.set_device(int(index))  # Triton launches on the current device
    return torch.device(name)


def is_ampere(device: torch.device) -> bool:
    """Ampere or newer. Older GPUs only emulate bfloat16, and Triton does not support them."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if is_ampere(device) else torch.float16


def free_memory(device: torch.device) -> int:
    """In bytes. For a CPU, this is all the installed memory."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def require_memory(nbytes: int, device: torch.device, what: str, hint: str) -> None:
    available = free_memory(device)
    if nbytes > available:
        needed = format_bytes(nbytes)
        free = format_bytes(available)
        raise UserError(f"{what} needs {needed} but {device} has {free}; {hint}")


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.{0 if unit == 'B' else 1}f} {unit}"
