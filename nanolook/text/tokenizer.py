"""Text to token ids and back, with a tokenizer.json or a SentencePiece tokenizer.model."""

import hashlib
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import sentencepiece
import tokenizers

from nanolook.errors import UserError, first_line, parsing, require
from nanolook.storage.files import read_text, replacing, require_text, write_json
from nanolook.storage.typed import Count, read_typed
from nanolook.text.long_text import encode_after, encode_whole

MAIN_FILES = ("tokenizer.json", "tokenizer.model")  # the first is preferred
SIDE_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
SPACE_MARK = "▁"  # SentencePiece's stand-in for a space
_NO_TOKENIZER = "it is not a tokenizer, so fetch it again"
MAX_PENDING = 64  # tokens; bytes that have made no character by then never will


class _Token(TypedDict):
    content: str


class _Template(TypedDict):
    name: str
    template: str


class _Settings(TypedDict, total=False):
    """What is read of tokenizer_config.json."""

    bos_token: str | _Token | None
    eos_token: str | _Token | None
    unk_token: str | _Token | None
    pad_token: str | _Token | None
    add_bos_token: bool | None
    legacy: bool | None
    added_tokens_decoder: dict[Count, _Token]
    chat_template: str | list[_Template] | None


class Tokenizer:
    """What both kinds share. Subclasses give `size`, `special`, and the two directions."""

    size: int
    special: dict[str, int]  # tokens that stand for no text, by their spelling
    add_bos = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.parent
        config = self.folder / "tokenizer_config.json"
        self.settings: Any = read_typed(config, _Settings) if config.exists() else {}
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()
        # Held in memory, so that saving never depends on the folder that they came from.
        beside = [self.folder / name for name in SIDE_FILES]
        self.files = {file.name: file.read_bytes() for file in beside if file.exists()}
        name = "tokenizer.json" if path.suffix == ".json" else "tokenizer.model"
        self.files[name] = path.read_bytes()

    def spelling(self, role: str) -> str:
        """Of `bos`, `eos`, `unk` or `pad`."""
        token = self.settings.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        usual = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}.get(role)
        return token or (usual if usual in self.special else "")

    @property
    def bos_id(self) -> int | None:
        return self.special.get(self.spelling("bos"))

    @property
    def eos_id(self) -> int | None:
        return self.special.get(self.spelling("eos"))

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
        bos = self.bos_id
        wanted = self.settings.get("add_bos_token", self.add_bos) and bos is not None
        return [bos, *ids] if wanted and bos is not None and ids[:1] != [bos] else ids

    def spellings(self) -> dict[str, int]:
        """Every token's id."""
        raise NotImplementedError

    @property
    def vocabulary_fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, however their files were saved."""
        return hashlib.sha256(json.dumps(self.spellings(), sort_keys=True).encode()).hexdigest()

    def require_fits(self, vocab_size: int) -> None:
        require(
            self.size <= vocab_size,
            f"the tokenizer has {self.size} tokens but vocab_size is {vocab_size}; "
            "use the model's own tokenizer, or a larger vocab_size",
        )

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            with replacing(folder / name) as partial:
                partial.write_bytes(content)


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        text = read_text(path)
        with parsing(path, _NO_TOKENIZER):
            self.backend = tokenizers.Tokenizer.from_str(text)
            self.backend.no_truncation()
            self.backend.no_padding()
            opening = self.backend.encode("a")
        self.size = max(self.backend.get_vocab().values(), default=-1) + 1
        require(self.size, f"{path} holds no token; {_NO_TOKENIZER}")
        added = self.backend.get_added_tokens_decoder()
        self.special = {token.content: i for i, token in added.items() if token.special}
        if opening.special_tokens_mask[:1] == [1]:  # its post-processor puts BOS first
            self.add_bos = True
            self.settings.setdefault("bos_token", opening.tokens[0])

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, as_text=True)

    def encode_marked(self, text: str) -> list[int]:
        return self._encode(text, as_text=False)

    def _encode(self, text: str, as_text: bool) -> list[int]:
        self.backend.encode_special_tokens = as_text
        require_text(text, "the text")
        with parsing(self.path):  # some faults in the file show only on some texts
            return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    def spellings(self) -> dict[str, int]:
        return self.backend.get_vocab()


class PieceTokenizer(Tokenizer):
    add_bos = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.backend: Any = sentencepiece.SentencePieceProcessor()
        with parsing(path, _NO_TOKENIZER):
            self.backend.load_from_serialized_proto(path.read_bytes())
        pieces = self.backend
        self.pieces = pieces.vocab_size()
        marks = [i for i in range(self.pieces) if pieces.is_control(i) or pieces.is_unknown(i)]
        self.special = {pieces.id_to_piece(i): i for i in marks}
        if (self.folder / "added_tokens.json").exists():
            self.special |= read_typed(self.folder / "added_tokens.json", dict[str, Count])
        for i, token in self.settings.get("added_tokens_decoder", {}).items():
            self.special[token["content"]] = int(i)
        self.silent = set(marks)
        self.size = max(self.pieces, max(self.special.values()) + 1)
        longest_first = sorted(self.special, key=len, reverse=True)
        self.marks = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        # A model that keeps text as it is can spell the space mark itself in bytes.
        in_bytes = [pieces.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        adds_space = pieces.id_to_piece(pieces.encode("\n") or [0])[0].startswith(SPACE_MARK)
        self.space_mark = in_bytes if pieces.is_byte(in_bytes[0]) and not adds_space else None

    def encode_plain(self, text: str) -> list[int]:
        if self.space_mark is None:
            return self.backend.encode(text)
        first, *rest = map(self.backend.encode, text.split(SPACE_MARK))
        return first + [token for part in rest for token in self.space_mark + part]

    def encode_marked(self, text: str) -> list[int]:
        ids = []
        for i, part in enumerate(self.marks.split(text)):
            if i % 2:
                ids.append(self.special[part])
            elif i and not self.settings.get("legacy", True):
                ids += self.encode_continuation(part)
            else:
                ids += self.encode_plain(part)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([i for i in ids if i < self.pieces and i not in self.silent])

    def spellings(self) -> dict[str, int]:
        return {self.backend.id_to_piece(i): i for i in range(self.pieces)} | self.special


class TextStream:
    """Tokens to text as they come: whole characters only, and nothing of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.decode = tokenizer.decode
        self.stop = stop
        self.stopped = False
        # A token's text depends on what precedes it (a leading space), so some context is kept.
        self.context = list(prompt[-1:])
        if "\ufffd" in self.decode(self.context):
            self.context = tokenizer.encode_plain("a")
        self.pending: list[int] = []  # tokens that end in the middle of a character
        self.held = ""  # text that may turn out to start a stop string

    def push(self, token: int | None, last: bool) -> str:
        """The text that is now certain. With `last`, all that is left."""
        self.pending += [] if token is None else [token]
        before = self.decode(self.context)
        text = self.decode(self.context + self.pending)
        new = text[len(before) :] if text.startswith(before) else self.decode(self.pending)
        complete = last or not new.endswith("\ufffd") or len(self.pending) >= MAX_PENDING
        text = self.held + (new if complete else new.rstrip("\ufffd"))
        found = [text.index(stop) for stop in self.stop if stop in text]
        if found:
            self.stopped = True
            return text[: min(found)]
        if not complete:
            return ""
        self.context = self.pending if new else (self.context + self.pending)[-MAX_PENDING:]
        self.pending = []
        openings = (n for s in self.stop for n in range(1, len(s)) if text.endswith(s[:n]))
        certain = len(text) - (0 if last else max(openings, default=0))
        self.held = text[certain:]
        return text[:certain]


def load_tokenizer(path: Path) -> Tokenizer | None:
    """From a tokenizer's file or a folder. None if the folder has none."""
    found = [path] if path.is_file() else [path / n for n in MAIN_FILES if (path / n).exists()]
    if not found:
        return None
    return (JsonTokenizer if found[0].suffix == ".json" else PieceTokenizer)(found[0])


def train_tokenizer(passages: Iterator[str], vocab_size: int, folder: Path) -> Tokenizer:
    """BPE with byte fallback and no normalisation, so that any text comes back unchanged."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=passages,
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,  # a small corpus may have fewer merges
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            max_sentence_length=1 << 14,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"cannot train a tokenizer of {vocab_size} pieces ({first_line(error).split('] ')[-1]})"
            "; it needs 259 and one for each common character, so raise model.vocab_size"
        ) from None
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "SentencePieceBackend", "special_tokens_pattern": "bos"} | settings,
    )
    with replacing(folder / "tokenizer.model") as partial:
        partial.write_bytes(model.getvalue())
    return PieceTokenizer(folder / "tokenizer.model")
