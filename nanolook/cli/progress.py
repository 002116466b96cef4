"""A progress bar for work that takes minutes."""

import sys
from typing import NoReturn

from tqdm import tqdm

LOG_INTERVAL = 30  # seconds between updates, when they go to a file


def progress(what: str, total: int, unit: str) -> "tqdm[NoReturn]":
    interval = 0.1 if sys.stderr.isatty() else LOG_INTERVAL
    return tqdm(desc=what, total=total, unit=f" {unit}", mininterval=interval, miniters=1)
