"""The settings that run.json stores, and how a command's differ. resume.py decides what follows."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanolook.config import Config
from nanolook.errors import naming, require
from nanolook.storage.config_file import KEYS, convert
from nanolook.training.out_dir import Record

_SECTIONS = ("data", "train")


def stored_settings(record: Record, path: Path) -> dict[str, Any]:
    """By `section.key`. A key that was added after the run was saved has its default."""
    settings = _by_key(asdict(Config()))
    with naming(path):
        for section in _SECTIONS:
            require(section in record["settings"], f"settings.{section} is missing; restore it")
        for key, value in _by_key(record["settings"]).items():
            if key in KEYS:
                settings[key] = convert(value, KEYS[key], f"settings.{key}")
    return settings


def changed_settings(
    config: Config, record: Record, path: Path, ignored: Collection[str]
) -> list[str]:
    """Each setting that differs from the stored one, in words."""
    stored = stored_settings(record, path)
    return [
        f"{path} has {key}={_as_in_yaml(stored[key])}, not {_as_in_yaml(value)}"
        for key, value in _by_key(asdict(config)).items()
        if value != stored[key] and key not in ignored
    ]


def _by_key(sections: dict[str, Any]) -> dict[str, Any]:
    return {f"{name}.{key}": value for name in _SECTIONS for key, value in sections[name].items()}


def _as_in_yaml(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
