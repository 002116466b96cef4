"""What a command asks for that its saved run was not given: each is noted, or refused."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanolook.config import Config
from nanolook.errors import UserError, naming, require
from nanolook.storage.config_file import KEYS, convert
from nanolook.storage.hf_config import from_hugging_face, to_hugging_face
from nanolook.training.out_dir import Record

HINT = "change it back, or choose another train.out_dir"
_AT_THE_START = ("train.init_from", "train.init_kv")
_PATHS = ("train.init_from", "data.validation")
# Their effects are compared instead: the tokens, the tokenizer and the folder itself.
_NAMES_ONLY = ("data.train", "data.tokenizer", "data.cache_dir", "train.out_dir")
# These would leave a finished run's weights as they are, but for rounding.
_NO_MATTER_ONCE_FINISHED = {
    f"train.{key}"
    for key in "steps epochs accumulation device kernels compile activation_checkpointing".split()
    + "parallel log_every save_every tensorboard".split()
}


def stored_settings(record: Record, path: Path) -> dict[str, Any]:
    """By `section.key`. A key that is newer than the run was at its default."""
    defaults = asdict(Config())
    with naming(path):
        for section in ("data", "train"):
            require(section in record["settings"], f"settings.{section} is missing; restore it")
        stored = {
            key: convert(value, KEYS[key], f"settings.{key}")
            for key, value in _flat(record["settings"]).items()
        }
    return _flat(defaults) | stored


def _flat(sections: dict[str, Any]) -> dict[str, Any]:
    pairs = ((f"{s}.{k}", value) for s in ("data", "train") for k, value in sections[s].items())
    return {key: value for key, value in pairs if key in KEYS}


def _changed(config: Config, record: Record, path: Path) -> Iterator[tuple[str, str]]:
    """Each key, and its change in words."""
    before = stored_settings(record, path)
    for key, now in _flat(asdict(config)).items():
        was = before[key]
        same = _places(was) == _places(now) if key in _PATHS else was == now
        if not same and key not in _NAMES_ONLY:
            was, now = (list(each) if isinstance(each, tuple) else each for each in (was, now))
            yield key, f"{key}={was}, not {now}"


def _places(names: str | tuple[str, ...] | None) -> list[str]:
    """However they are spelled. They need not exist any more."""
    names = (names,) if isinstance(names, str) else names or ()
    return [os.path.realpath(os.path.expanduser(name.replace("\0", ""))) for name in names]


def require_same_start(config: Config, record: Record, path: Path) -> None:
    for key, change in _changed(config, record, path):
        require(key not in _AT_THE_START, f"{path} has {change}; {HINT}")


def require_same_model(now: dict[str, Any], record: Record, path: Path) -> None:
    with naming(path):
        was = to_hugging_face(from_hugging_face(record["model"]))
    for key in ["layer_types", *was, *now]:
        if was.get(key) != now.get(key):
            raise UserError(f"{path} has model.{key}={was.get(key)}, not {now.get(key)}; {HINT}")


def changed_settings(config: Config, record: Record, path: Path, finished: bool) -> list[str]:
    ignored = _NO_MATTER_ONCE_FINISHED if finished else set()
    return [
        f"{path} has {text}" for key, text in _changed(config, record, path) if key not in ignored
    ]
