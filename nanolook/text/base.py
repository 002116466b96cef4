"""What every tokenizer has: its files, its named tokens, and what is saved of them."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from nanolook.errors import UserError, require
from nanolook.storage.files import read_json, replacing
from nanolook.storage.paths import as_path
from nanolook.text import byte_pairs, declared
from nanolook.text.declared import CONFIG, SIDE_FILES
from nanolook.text.long_text import encode_after, encode_whole

SPACE_MARK = "▁"  # what SentencePiece writes for a space
# In a rendered chat, this goes before each special token that the template itself wrote. It is a
# lone surrogate, which no valid text can hold.
CONTROL = "\ud800"
NO_MATCH = "(?!)"
NOT_A_TOKENIZER = "it is not a tokenizer, so fetch it again"
MISTRALS = ("mistral", "ministral")  # transformers ignores the class that their tokenizer names
_UNMERGED = "\U0010fffd"  # a character that no normalizer removes and no piece joins to the next
_KEEP_SPACING = "llama_spacing"  # our own key, for a Mistral that has a Llama's tokenizer
_USUAL_SPELLINGS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}


def any_of(spellings: Iterable[str]) -> str:
    """A regular expression that matches any of them, and prefers the longest."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or NO_MATCH


class Tokenizer:
    """The base of both kinds. A subclass sets the attributes below, and encodes and decodes."""

    size: int
    special: dict[str, int]  # tokens that stand for no text, by their spelling
    added: Mapping[str, int]  # the special tokens, and the words that are also matched whole
    _unknown_id: int | None
    _base_size: int  # the size without added tokens
    prefix: list[int]  # the ids that go before every prompt

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.parent
        self.settings: Any = declared.read_settings(self.folder)
        # Cached token files are named by these two, so that they are made again after a change.
        self.rules: list[Any] = []  # the settings that change the ids of plain text
        self.marking: list[Any] = []  # the settings that change the ids of text with special tokens
        self._model = declared.model_settings(self.folder)
        self._class = self.settings.get("tokenizer_class") or self._model.get("tokenizer_class")
        # The files are kept in memory, so that saving does not depend on their folder.
        beside = [self.folder / name for name in SIDE_FILES]
        beside += sorted(self.folder.glob(declared.MORE_TEMPLATES))
        self.files = {str(f.relative_to(self.folder)): f.read_bytes() for f in beside if f.exists()}
        self._config = read_json(self.folder / CONFIG) if CONFIG in self.files else {}
        content = path.read_bytes()
        if path.name == byte_pairs.FILES[0]:
            is_qwen = "qwen" in str(self._class or self._model.get("model_type")).lower()
            adds_space = bool(self.settings.get("add_prefix_space"))
            content = byte_pairs.as_json(self.folder, is_qwen, adds_space)
        self.files["tokenizer.json" if path.suffix == ".json" else "tokenizer.model"] = content
        self.fingerprint = hashlib.sha256(content).hexdigest()
        self._spacing = self._llama_spacing(self._model)

    def _llama_spacing(self, model: dict[str, Any]) -> str | None:
        """Where transformers' LlamaTokenizer puts a space, whatever the tokenizer's file says.

        It is `always` (before the text and after each added token), `first` (only before the text)
        or `never`. None means that the file's own rules apply.
        """
        settings = self.settings
        if "LlamaTokenizer" not in str(self._class):
            return None
        if model.get("model_type") in MISTRALS and not settings.get(_KEEP_SPACING):
            is_modern = self.path.suffix != ".json" and settings.get("legacy") is False
            return "first" if is_modern else None
        if settings.get("add_prefix_space") is False:
            return "never"
        return "always" if settings.get("legacy") and "Code" not in str(self._class) else "first"

    def spelling(self, role: str) -> str:
        """The text of the `bos`, `eos`, `unk` or `pad` token. It is empty if there is none."""
        token = self.settings.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        if f"{role}_token" in self.settings:
            return token or ""
        if _USUAL_SPELLINGS.get(role) in self.special:
            return _USUAL_SPELLINGS[role]
        stored = self._model.get("eos_token_id") if role == "eos" else None
        ids = stored if isinstance(stored, list) else [stored]
        return next((text for i in ids for text, own in self.special.items() if own == i), "")

    @property
    def bos_id(self) -> int | None:
        return self.special.get(self.spelling("bos"))

    @property
    def eos_id(self) -> int | None:
        return self.special.get(self.spelling("eos"))

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.special))

    @cached_property
    def _special_spellings(self) -> dict[int, str]:
        return {i: text for text, i in self.special.items()}

    @property
    def has_special_pieces(self) -> bool:
        """Whether some special token is also an ordinary piece of the vocabulary."""
        return any(self.encode_plain(text) != self._encode_words(text) for text in self.special)

    def encode_plain(self, text: str) -> list[int]:
        """Treats everything as text, even what is spelled like a special token."""
        return self._spelled_out(self._encode_words(text))

    def _encode_words(self, text: str) -> list[int]:
        """Recognises only those added tokens that are not special."""
        raise NotImplementedError

    def _spelled_out(self, ids: list[int]) -> list[int]:
        """Replaces each special token by its characters, but keeps the one for unknown text.

        A special token that is also an ordinary piece of the vocabulary can come out of any text.
        """
        found = self._special_spellings.keys() & ids
        found.discard(self._unknown_id)
        if not found:
            return ids
        spelled: dict[int, list[int]] = {i: [] for i in found}
        for i in found:
            for character in self._special_spellings[i]:
                spelled[i] += encode_after(self._encode_words, _UNMERGED, character)
        return [each for i in ids for each in spelled.get(i, [i])]

    def encode_marked(self, text: str) -> list[int]:
        """Recognises special tokens by their spelling."""
        raise NotImplementedError

    def encode_chat(self, text: str) -> list[int]:
        """Recognises only the special tokens that follow CONTROL. Any other stays text."""
        bare = text.replace(CONTROL, "")
        ids = self.encode_marked(bare)
        spelled = len(self.special_pattern.findall(bare))
        found = sum(i in self._special_spellings for i in ids)  # a normalizer may spell more
        return ids if max(spelled, found) <= text.count(CONTROL) else self._encode_controls(text)

    def _encode_controls(self, text: str) -> list[int]:
        """`encode_chat` for a text in which some special tokens must stay text."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids past the tokenizer's end, give no text."""
        raise NotImplementedError

    def encode_bare(self, text: str) -> list[int]:
        """As in transformers, special tokens are recognised unless split_special_tokens is set."""
        as_text = self.settings.get("split_special_tokens")
        return encode_whole(self.encode_plain if as_text else self.encode_marked, text)

    def encode(self, text: str) -> list[int]:
        """Encodes a prompt, with BOS if the tokenizer asks for it and the text has none."""
        ids = self.encode_bare(text)
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def spellings(self) -> dict[str, int]:
        """Every token's id."""
        raise NotImplementedError

    @property
    def vocabulary_fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, however their files were saved."""
        return hashlib.sha256(json.dumps(self.spellings(), sort_keys=True).encode()).hexdigest()

    def require_fits(self, vocab_size: int) -> None:
        """Added tokens may lie past the embedding, as a padding token often does."""
        require(
            (self._base_size or self.size) <= vocab_size,
            f"the tokenizer has {self.size} tokens but vocab_size is {vocab_size}; "
            "use the model's own tokenizer, or a larger vocab_size",
        )

    def require_embedded(self, largest: int, vocab_size: int) -> None:
        """Refuses a text whose `largest` id is an added token past the embedding."""
        if vocab_size <= largest < self.size:
            text = next((text for text, i in self.spellings().items() if i == largest), "")
            raise UserError(
                f"the token {text!r} has id {largest}, and the model has only {vocab_size}; "
                f"leave it out, or train with model.vocab_size={self.size} to add it"
            )

    def _assumed(self) -> dict[str, Any]:
        """The keys of tokenizer_config.json that we assume when no file gives them."""
        return {f"{role}_token": self.spelling(role) or None for role in ("bos", "eos")}

    def _as_written(self) -> dict[str, Any]:
        """The keys that make transformers follow the tokenizer's file as it is written."""
        return {"tokenizer_class": "PreTrainedTokenizerFast"}

    def completed_files(self, folder: Path) -> dict[str, bytes]:
        """`files` with our assumptions written out, so that they give the same ids in `folder`."""
        config = self._assumed() | self._config
        config |= {"tokenizer_class": self._class} if self._class else self._as_written()
        if self._llama_spacing(declared.model_settings(folder)) != self._spacing:
            config |= {_KEEP_SPACING: True} if self._spacing else self._as_written()
        if config == self._config:
            return self.files
        return self.files | {CONFIG: (json.dumps(config, indent=2) + "\n").encode()}

    def save(self, folder: str | Path) -> None:
        folder = as_path(folder)
        for name, content in self.completed_files(folder).items():
            with replacing(folder / name) as partial:
                partial.write_bytes(content)
