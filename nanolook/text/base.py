"""What every tokenizer has: its files, its named tokens, and what is saved of them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nanolook.errors import UserError, require
from nanolook.storage.files import read_json, replacing
from nanolook.storage.paths import as_path
from nanolook.text import byte_pairs, declared
from nanolook.text.declared import CONFIG, SIDE_FILES
from nanolook.text.long_text import encode_after, encode_whole

_KEEP_SPACING = "llama_spacing"  # our key, for a Llama's tokenizer that a Mistral was trained with
_USUAL = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}


class Tokenizer:
    """What both kinds share. Subclasses give `size`, `special`, and the two directions."""

    size: int
    special: dict[str, int]  # tokens that stand for no text, by their spelling
    added: Mapping[str, int] = {}  # those, and the words that are matched whole like them
    add_bos = False
    _learned = 0  # the size without added tokens

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.parent
        self.settings: Any = declared.read_settings(self.folder)
        self.rules: list[Any] = []  # what other files change about the ids of plain text
        self.marking: list[Any] = []  # and of text with special tokens
        self._model = declared.model_settings(self.folder)
        self._class = self.settings.get("tokenizer_class") or self._model.get("tokenizer_class")
        # Held in memory, so that saving never depends on the folder that they came from.
        beside = [self.folder / name for name in SIDE_FILES]
        self.files = {file.name: file.read_bytes() for file in beside if file.exists()}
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
        """transformers' LlamaTokenizer ignores what its file says of spaces. It puts one before
        text `always`, at the `first` place only, or `never`. None: the file is run as it is.
        """
        settings = self.settings
        if "LlamaTokenizer" not in str(self._class):
            return None
        if model.get("model_type") == "mistral" and not settings.get(_KEEP_SPACING):
            is_modern = self.path.suffix != ".json" and settings.get("legacy") is False
            return "first" if is_modern else None
        if settings.get("add_prefix_space") is False:
            return "never"
        return "always" if settings.get("legacy") and "Code" not in str(self._class) else "first"

    def spelling(self, role: str) -> str:
        """Of `bos`, `eos`, `unk` or `pad`."""
        token = self.settings.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        if f"{role}_token" in self.settings:
            return token or ""
        if _USUAL.get(role) in self.special:
            return _USUAL[role]
        stored = self._model.get("eos_token_id") if role == "eos" else None
        ids = stored if isinstance(stored, list) else [stored]
        return next((text for i in ids for text, own in self.special.items() if own == i), "")

    @property
    def bos_id(self) -> int | None:
        return self.special.get(self.spelling("bos"))

    @property
    def eos_id(self) -> int | None:
        return self.special.get(self.spelling("eos"))

    @property
    def _opening(self) -> list[int]:
        """What goes before every prompt."""
        wanted = self.settings.get("add_bos_token", self.add_bos)
        return [self.bos_id] if wanted and self.bos_id is not None else []

    def encode_plain(self, text: str) -> list[int]:
        """Everything is text, even what is spelled like a special token."""
        raise NotImplementedError

    def encode_marked(self, text: str) -> list[int]:
        """Special tokens are recognised by their spelling, as a chat template needs."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids past the tokenizer's end, give no text."""
        raise NotImplementedError

    def encode_continuation(self, text: str) -> list[int]:
        """Plain text that follows a line break: it gets no start-of-text space."""
        return encode_after(self.encode_plain, "\n", text)

    def encode(self, text: str) -> list[int]:
        """A prompt: with BOS where the tokenizer asks for it."""
        ids = encode_whole(self.encode_marked, text)
        opening = self._opening
        return ids if ids[: len(opening)] == opening else opening + ids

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
            (self._learned or self.size) <= vocab_size,
            f"the tokenizer has {self.size} tokens but vocab_size is {vocab_size}; "
            "use the model's own tokenizer, or a larger vocab_size",
        )

    def require_embedded(self, largest: int, vocab_size: int) -> None:
        """For the largest id of a text."""
        if vocab_size <= largest < self.size:
            text = next((text for text, i in self.spellings().items() if i == largest), "")
            raise UserError(
                f"the token {text!r} has id {largest}, and the model has only {vocab_size}; "
                f"leave it out, or train with model.vocab_size={self.size} to add it"
            )

    def _assumed(self) -> dict[str, Any]:
        """As keys of tokenizer_config.json, what holds here even if no file says so."""
        return {f"{role}_token": self.spelling(role) or None for role in ("bos", "eos")}

    def _as_written(self) -> dict[str, Any]:
        """The keys that make transformers run its file as it is."""
        return {"tokenizer_class": "PreTrainedTokenizerFast"}

    def completed_files(self, folder: Path) -> dict[str, bytes]:
        """`files`, with all that was assumed written out, to mean the same in `folder`."""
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
