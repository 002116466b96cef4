"""What the files beside a tokenizer declare: its special and added tokens, and its chat template.

Where two files disagree, we follow the one that transformers follows. The other fills its gaps.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from nanolook.errors import UserError, require
from nanolook.storage.files import read_json, read_text
from nanolook.storage.typed import Count, read_typed

CONFIG = "tokenizer_config.json"
MAIN_FILES = ("tokenizer.json", "tokenizer.model")  # the first is preferred
UNREAD_FILES = ("tekken.json", "tiktoken.model", "tokenizer.model.v*")  # transformers' last resorts
SIDE_FILES = (
    *(CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
MORE_TEMPLATES = "additional_chat_templates/*.jinja"  # each has its file's name, such as tool_use


class _Token(TypedDict):
    content: str
    special: NotRequired[bool | None]
    lstrip: NotRequired[bool | None]
    rstrip: NotRequired[bool | None]
    single_word: NotRequired[bool | None]
    normalized: NotRequired[bool | None]


class _Template(TypedDict):
    name: str
    template: str


class _Settings(TypedDict, total=False):
    """What is read of tokenizer_config.json, and of the files that hold parts of it."""

    bos_token: str | _Token | None
    eos_token: str | _Token | None
    unk_token: str | _Token | None
    pad_token: str | _Token | None
    additional_special_tokens: list[str | _Token] | None
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token] | None
    added_tokens_decoder: dict[Count, _Token]
    add_bos_token: bool | None
    add_prefix_space: bool | None
    legacy: bool | None
    split_special_tokens: bool | None
    tokenizer_class: str | None
    chat_template: str | list[_Template] | dict[str, str] | None


@dataclass(frozen=True)
class Added:
    """A token that is matched whole, before the text is split. The flags are `tokenizers`' own."""

    content: str
    id: int | None = None  # None means the id that it already has, or else the next free one
    special: bool = True  # it stands for no text
    lstrip: bool = False  # the spaces before it are removed
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


def _added(token: Any, **known: Any) -> Added:
    if isinstance(token, str):
        return Added(token, **known)
    special = known.pop("special", bool(token.get("special")))
    flags = {name: bool(token.get(name)) for name in ("lstrip", "rstrip", "single_word")}
    normalized = bool(token.get("normalized", not special))
    return Added(token["content"], special=special, normalized=normalized, **flags, **known)


def _read(path: Path, kind: Any) -> dict[str, Any]:
    return read_typed(path, kind) if path.exists() else {}


def read_settings(folder: Path) -> dict[str, Any]:
    config = _read(folder / CONFIG, _Settings)
    names = _read(folder / "special_tokens_map.json", _Settings)
    settings = names | config if "added_tokens_decoder" in config else config | names
    if str(settings.get("tokenizer_class")).startswith(("Qwen2Tokenizer", "GPT2Tokenizer")):
        settings.setdefault("eos_token", "<|endoftext|>")
    require(
        not settings.get("fast_tokenizer_files"),
        f"{folder / CONFIG}: fast_tokenizer_files is not implemented; "
        "save the tokenizer again with transformers, and remove that key",
    )
    return settings | {"templates": _templates(folder, settings)}


def _templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """By name. They are read at once, since the folder may change before the first chat."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {path.stem: path for path in folder.glob(MORE_TEMPLATES)}
    from_files = {name: read_text(path) for name, path in files.items() if path.exists()}
    if "default" in from_files:
        return from_files
    source = settings.get("chat_template")
    source = source or _read(folder / "chat_template.json", _Settings).get("chat_template") or {}
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}
    return ({"default": source} if isinstance(source, str) else source) | from_files


def model_settings(folder: Path) -> dict[str, Any]:
    """The checkpoint's config.json. Beside a lone tokenizer, that file may be anything."""
    with suppress(UserError, OSError):
        stored = read_json(folder / "config.json")
        return stored if "model_type" in stored else {}
    return {}


def named_tokens(settings: dict[str, Any]) -> dict[str, Added]:
    """The tokens that have a role, by its key: `bos_token`, `image_token` and so on."""
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {k: _added(named[k], special=True) for k, v in texts.items() if v and isinstance(v, str)}


def added_tokens(folder: Path, settings: dict[str, Any], own: list[Added]) -> list[Added]:
    """The declared tokens and the main file's `own`, in the order in which they get their ids."""
    named = {token.content: token for token in named_tokens(settings).values()}
    listed = settings.get("extra_special_tokens")
    if not (listed and isinstance(listed, list)):
        listed = settings.get("additional_special_tokens") or []
    special = {t.content: t for t in (_added(each, special=True) for each in listed)}
    special = named | special | named  # named tokens come first, and keep their flags
    decoder = settings.get("added_tokens_decoder", {})
    declared = [_added(token, id=int(i)) for i, token in decoder.items()]
    from_file = [
        Added(text, i, special=text in special, normalized=text not in special)
        for text, i in _read(folder / "added_tokens.json", dict[str, Count]).items()
    ]
    tokens = {each.content: each for each in (*from_file, *own, *declared) if each.content}
    ordered = sorted(tokens.values(), key=lambda token: token.id or 0)
    ordered += [token for text, token in special.items() if text and text not in tokens]
    return [replace(each, special=each.special or each.content in named) for each in ordered]


def stored_template(settings: dict[str, Any], name: str = "default") -> str | None:
    templates = settings["templates"]
    return templates.get(name, templates.get("default"))
