"""The sampling settings that a record of --prompts may carry, in place of the flags' values."""

from typing import Any, TypedDict

from nanolook.errors import require
from nanolook.storage.cells import decoded
from nanolook.storage.files import require_text
from nanolook.storage.records import plain_name
from nanolook.storage.typed import typed

MAX_SAMPLES = 1 << 16


class Settings(TypedDict, total=False):
    """Each has the name and the meaning of a flag of generate.py."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int
    stop: tuple[str, ...]
    ignore_eos: bool
    logprobs: int
    num_samples: int


_OPENAI_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "num_samples",
}
_NOT_IMPLEMENTED = ("frequency_penalty", "presence_penalty")


def settings_in(record: dict[str, Any], is_csv: bool) -> dict[str, Any]:
    """A null, or an empty cell, leaves the flag's value as it is."""
    settings: dict[str, Any] = {}
    for key, value in record.items():
        name = plain_name(key)
        name = _OPENAI_NAMES.get(name, name)
        if value is None or value == "":
            continue
        if name in _NOT_IMPLEMENTED:
            is_off = typed(value, float, key) == 0
            require(is_off, f"{key} is not implemented; use repetition_penalty, or drop it")
        if name == "logprobs" and str(value).lower() in ("true", "false"):
            value = typed(value, bool, key)
        if name == "logprobs" and isinstance(value, bool | list):
            if value is not True:  # a list is the output of an earlier --logprobs
                continue
            value = 0
        if name == "stop" and is_csv and isinstance(listed := decoded(value), list):
            value = listed
        if is_csv and Settings.__annotations__.get(name) is float:
            value = str(value).replace(",", ".")  # a decimal comma, as none is in the thousands
        if name in Settings.__annotations__:
            value = typed(value, Settings.__annotations__[name], key)
            require(settings.get(name, value) == value, f"has two values for {name}; keep one")
            settings[name] = value
    for text in settings.get("stop", ()):
        require_text(text, "stop")
    samples = settings.get("num_samples", 1)
    require(1 <= samples <= MAX_SAMPLES, f"num_samples is {samples}; use 1 to {MAX_SAMPLES:,}")
    return settings
