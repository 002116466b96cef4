"""What a command asks for that its saved run was not given: each is noted, or refused."""

import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanolook.config import Config, TrainConfig
from nanolook.errors import UserError, naming, require
from nanolook.storage.config_file import KEYS, convert
from nanolook.storage.files import read_json
from nanolook.storage.hf_config import from_hugging_face, to_hugging_face
from nanolook.storage.hub import find_folder
from nanolook.storage.paths import user_path
from nanolook.storage.weights import fingerprint
from nanolook.training.out_dir import Record

HINT = "change it back, or choose another train.out_dir"
# These only name things, which are compared themselves.
_NAMES = ("data.train", "data.tokenizer", "data.cache_dir", "train.out_dir", "train.init_from")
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


def changed_start(config: Config, record: Record, path: Path) -> list[str]:
    """Refuses other starting weights. The same ones may have moved, gone or been trained on."""
    before = stored_settings(record, path)
    was = before["train.init_from"]
    now = config.train.init_from
    change = f"{path} has train.init_from={was}, not {now}"
    require(record["base"] or not now, f"{change}; {HINT}")
    if not now:
        return [change] if was else []
    kv = before["train.init_kv"]
    require(kv == config.train.init_kv, f"{path} has train.init_kv={kv}; {HINT}")
    found = None
    with suppress(UserError):  # a resumed run does not need it, and asks no hub
        found = record.get("start") and fingerprint(find_folder(Path(now)))
    if found and found == record.get("start"):
        return []
    same_name = was and os.path.realpath(user_path(was)) == os.path.realpath(user_path(now))
    require(same_name or not (was or found), f"{change}; {HINT}")
    return [f"{now} has changed since {path} started from it"] if found else []


def require_same_model(now: dict[str, Any], record: Record, path: Path) -> None:
    was = to_hugging_face(from_hugging_face(record["model"], path))
    for key in ["layer_types", *was, *now]:
        if was.get(key) != now.get(key):
            raise UserError(f"{path} has model.{key}={was.get(key)}, not {now.get(key)}; {HINT}")


def require_same_trainable(config: Config, record: Record, path: Path) -> None:
    """The optimizer's state is for those weights alone."""
    was = stored_settings(record, path)["train.trainable"]
    require(was == config.train.trainable, f"{path} has train.trainable={was}; {HINT}")


def changed_settings(config: Config, record: Record, path: Path, finished: bool) -> dict[str, str]:
    """Each changed key, and the change in words."""
    ignored = {*_NAMES, *(_NO_MATTER_ONCE_FINISHED if finished else ())}
    before = stored_settings(record, path)
    return {
        key: f"{path} has {key}={_shown(before[key])}, not {_shown(now)}"
        for key, now in _flat(asdict(config)).items()
        if now != before[key] and key not in ignored
    }


def changed_data(progress: dict[str, Any], state: Path, data: str, validation: str) -> list[str]:
    same = {
        "training": progress["data"] == data,
        "validation": progress.get("validation", validation) == validation,
    }
    path = state / "progress.json"
    return [
        f"the {name} data has changed since {path} was saved" for name in same if not same[name]
    ]


def is_edited(path: Path, model: dict[str, Any]) -> bool:
    """Whether a config.json no longer describes the model that was saved with it."""
    return to_hugging_face(from_hugging_face(read_json(path), path)) != model


def _shown(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def unused_settings(settings: TrainConfig, processes: int) -> list[str]:
    unused = {
        "epochs": settings.steps and "beside train.steps",
        "init_kv": not settings.init_from and "without train.init_from",
        "residual_weight": not settings.teacher and "without train.teacher",
        "parallel": processes == 1 and "in one process",
    }
    return [
        f"train.{key}: no effect {why}"
        for key, why in unused.items()
        if why and getattr(settings, key) != getattr(TrainConfig, key)
    ]
