"""Text to token ids and back, with a tokenizer.json or a SentencePiece tokenizer.model."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import decoders, pre_tokenizers

from nanolook.errors import parsing, require
from nanolook.storage.files import read_text, require_text
from nanolook.storage.paths import as_path
from nanolook.text import byte_pairs, declared
from nanolook.text.base import Tokenizer
from nanolook.text.declared import MAIN_FILES, Added
from nanolook.text.long_text import Encode

SPACE_MARK = "▁"  # SentencePiece's stand-in for a space
_NO_TOKENIZER = "it is not a tokenizer, so fetch it again"
MAX_PENDING = 64  # tokens; bytes that have made no character by then never will
# Appended to a SentencePiece model, this overrides its normalizer_spec: no character map, no
# space put first, and none removed.
_NO_NORMALIZING = b"\x1a\x06\x12\x00\x18\x00\x20\x00"
_USER_DEFINED = b"\x15\0\0\0\0\x18\x04"  # follows such a piece there; the library cannot be asked


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        is_pair = path.name == byte_pairs.FILES[0]
        text = self.files["tokenizer.json"].decode() if is_pair else read_text(path)
        with parsing(path, _NO_TOKENIZER):
            self.backend = tokenizers.Tokenizer.from_str(text)
            self.backend.no_truncation()
            self.backend.no_padding()
            probe = self.backend.encode("a")
        # As in transformers, its post-processor decides on BOS, whatever add_bos_token says.
        first = itertools.takewhile(bool, probe.special_tokens_mask)
        self._first = probe.ids[: len(list(first))]
        if self._first:
            self.add_bos = True
            self.settings.setdefault("bos_token", probe.tokens[0])
        self._learned = self.backend.get_vocab_size(with_added_tokens=False)
        if self._spacing and self.backend.token_to_id("<0x00>") is not None:  # not byte-level
            self._space_like_llama(self._spacing)
        self._add_declared()
        self.size = max(self.backend.get_vocab().values(), default=-1) + 1
        require(self.size, f"{path} holds no token; {_NO_TOKENIZER}")
        added = self.backend.get_added_tokens_decoder()
        self.added = {token.content: i for i, token in added.items()}
        self.special = {token.content: i for i, token in added.items() if token.special}

    def _space_like_llama(self, scheme: str) -> None:
        steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        steps += [] if scheme == "never" else [decoders.Strip(" ", left=1)]
        self.backend.normalizer = None
        self.backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
        self.backend.decoder = decoders.Sequence(steps)
        self.rules.append(scheme)

    def _add_declared(self) -> None:
        found = self.backend.get_added_tokens_decoder()
        own = [Added(id=i, **token.__getstate__()) for i, token in found.items()]
        tokens = declared.added_tokens(self.folder, self.settings, own)
        known = set(own)
        self.rules += [asdict(token) for token in tokens if token not in known]
        self.marking = [self._first]
        # All of them, since those that are `normalized` were matched by the old normalizer.
        flags = [{k: v for k, v in asdict(token).items() if k != "id"} for token in tokens]
        self.backend.add_tokens([tokenizers.AddedToken(**each) for each in flags])

    @property
    def _opening(self) -> list[int]:
        return self._first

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
        self._verbatim: Any = sentencepiece.SentencePieceProcessor()
        stored = self.files["tokenizer.model"]
        with parsing(path, _NO_TOKENIZER):
            self.backend.load_from_serialized_proto(stored)
            if self._spacing:
                self._verbatim.load_from_serialized_proto(stored + _NO_NORMALIZING)
        pieces = self.backend
        self.pieces = self._learned = pieces.vocab_size()
        for role, i in (("bos", pieces.bos_id()), ("eos", pieces.eos_id())):
            if i >= 0:
                self.settings.setdefault(f"{role}_token", pieces.id_to_piece(i))
        self._add_declared()
        self.silent = set(self.special.values())
        everything = list(self._flags.values())
        self.marks = _finder(everything)
        words = [token for token in everything if not token.special]
        self._word_marks = _finder(words)
        self._words = {self.added[token.content]: token.content for token in words}
        self.rules = [*filter(None, [self._spacing]), *map(asdict, words)]
        self.marking = [self._opening, self.settings.get("legacy"), *map(asdict, everything)]
        # A model that keeps text as it is can spell the space mark itself in bytes.
        in_bytes = [pieces.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        adds_space = pieces.id_to_piece(pieces.encode("\n") or [0])[0].startswith(SPACE_MARK)
        self.space_mark = in_bytes if pieces.is_byte(in_bytes[0]) and not adds_space else None

    def _add_declared(self) -> None:
        pieces = self.backend
        marks = [i for i in range(self.pieces) if pieces.is_control(i) or pieces.is_unknown(i)]
        own = [Added(pieces.id_to_piece(i), i) for i in marks]
        symbols = self._user_defined()
        if self._spacing:  # else the library matches them itself
            own += [Added(text, i, special=False) for text, i in symbols.items()]
        self._flags = {t.content: t for t in declared.added_tokens(self.folder, self.settings, own)}
        ids: dict[str, int] = {}
        self.size = self.pieces
        for text, token in self._flags.items():
            i = pieces.piece_to_id(text)
            if pieces.id_to_piece(i) != text:
                i = self.size if token.id is None else token.id
            ids[text] = i
            self.size = max(self.size, i + 1)
        self.added = symbols | ids
        self.special = {text: i for text, i in ids.items() if self._flags[text].special}

    def _user_defined(self) -> dict[str, int]:
        stored = self.files["tokenizer.model"]
        ids = range(self.pieces) if _USER_DEFINED in stored else ()
        texts = {
            self.backend.id_to_piece(i).encode(): i for i in ids if not self.backend.get_score(i)
        }
        entries = {text: bytes([len(text) % 256]) + text + _USER_DEFINED for text in texts}
        return {text.decode(): i for text, i in texts.items() if entries[text] in stored}

    def _assumed(self) -> dict[str, Any]:
        return super()._assumed() | {"add_bos_token": bool(self._opening)}

    def _as_written(self) -> dict[str, Any]:
        return {
            "tokenizer_class": "SentencePieceBackend",
            "special_tokens_pattern": "bos" if self._opening else "none",
            "unk_token": self.spelling("unk") or None,
        }

    def _encode_start(self, text: str) -> list[int]:
        """Text that holds no added token, with any space that goes first."""
        if self._spacing:
            is_bare = self._spacing != "never" and text[:1] not in ("", " ", SPACE_MARK)
            return self._verbatim.encode(" " + text if is_bare else text)
        if self.space_mark is None:
            return self.backend.encode(text)
        first, *rest = map(self.backend.encode, text.split(SPACE_MARK))
        return first + [token for part in rest for token in self.space_mark + part]

    def _encode(self, text: str, marks: re.Pattern[str], start: Encode) -> list[int]:
        parts = marks.split(text)  # text and added tokens in turn
        for i in range(1, len(parts), 2):
            if self._flags[parts[i]].lstrip:
                parts[i - 1] = parts[i - 1].rstrip()
            if self._flags[parts[i]].rstrip:
                parts[i + 1] = parts[i + 1].lstrip()
        later = start
        if self._spacing == "first":
            later = self._verbatim.encode
        elif not (self._spacing or self.settings.get("legacy", True)):
            later = self.encode_continuation
        ids = start(parts[0])
        for mark, part in zip(parts[1::2], parts[2::2], strict=True):
            ids += [self.added[mark], *later(part)]
        return ids

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, self._word_marks, self._encode_start)

    def encode_marked(self, text: str) -> list[int]:
        return self._encode(text, self.marks, self.encode_plain)

    def decode(self, ids: Sequence[int]) -> str:
        shown = [i for i in ids if i in self._words or (i < self.pieces and i not in self.silent)]
        pieces = self._verbatim if self._spacing else self.backend
        text = ""
        for are_words, run in itertools.groupby(shown, self._words.__contains__):
            if are_words:
                text += "".join(self._words[i].replace(SPACE_MARK, " ") for i in run)
            elif text:
                before = [pieces.unk_id()]  # a first piece would lose its space
                text += pieces.decode([*before, *run]).removeprefix(pieces.decode(before))
            else:
                text = pieces.decode(list(run))
        return text.removeprefix(" ") if self._spacing in ("first", "always") else text

    def spellings(self) -> dict[str, int]:
        return {self.backend.id_to_piece(i): i for i in range(self.pieces)} | dict(self.added)


def _finder(tokens: list[Added]) -> re.Pattern[str]:
    forms = {False: "{}", True: r"(?<!\w){}(?!\w)"}
    longest_first = sorted(tokens, key=lambda token: -len(token.content))
    choices = [forms[each.single_word].format(re.escape(each.content)) for each in longest_first]
    return re.compile(f"({'|'.join(choices) or '(?!)'})")


class TextStream:
    """Tokens to text as they come: whole characters only, and nothing of a stop string.

    A special token gives no text, but a stop string can match its spelling.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.decode = tokenizer.decode
        self.stop = stop
        self.stopped = False
        self._spelled = {i: text for text, i in tokenizer.special.items()} if stop else {}
        # A token's text depends on what precedes it (a leading space), so some context is kept.
        self.context = list(prompt[-1:])
        if "\ufffd" in self.decode(self.context):
            self.context = tokenizer.encode_plain("a")
        self.pending: list[int] = []  # tokens that end in the middle of a character
        self.held = ""  # text that may turn out to start a stop string
        self._shown: list[bool] = []  # for each of its characters: is it of no special token

    def push(self, token: int | None, last: bool) -> str:
        """The text that is now certain. With `last`, all that is left."""
        self.pending += [] if token is None else [token]
        before = self.decode(self.context)
        text = self.decode(self.context + self.pending)
        new = text[len(before) :] if text.startswith(before) else self.decode(self.pending)
        spelled = "" if token is None else self._spelled.get(token, "")
        complete = last or spelled or not new.endswith("\ufffd") or len(self.pending) >= MAX_PENDING
        new = new if complete else new.rstrip("\ufffd")
        text = self.held + new + spelled
        shown = self._shown + [True] * len(new) + [False] * len(spelled)
        found = [text.index(stop) for stop in self.stop if stop in text]
        if found:
            self.stopped = True
            return "".join(itertools.compress(text[: min(found)], shown))
        if not complete:
            return ""
        self.context = self.pending if new else (self.context + self.pending)[-MAX_PENDING:]
        self.pending = []
        openings = (n for s in self.stop for n in range(1, len(s)) if text.endswith(s[:n]))
        certain = len(text) - (0 if last else max(openings, default=0))
        self.held = text[certain:]
        self._shown = shown[certain:]
        return "".join(itertools.compress(text[:certain], shown))


def spell(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """`decode`, with the special tokens spelled out."""
    stream = TextStream(tokenizer, [], ())
    names = {i: text for text, i in tokenizer.special.items()}
    text = "".join(stream.push(i, last=i in names) + names.get(i, "") for i in ids)
    return text + stream.push(None, last=True)


def load_tokenizer(path: str | Path) -> Tokenizer | None:
    """From a tokenizer's file, a folder or a hub id. None if the folder has none."""
    place = as_path(path)
    if isinstance(path, str) and not place.exists():
        from nanolook.storage.hub import find_folder  # slow, and often unneeded

        place = find_folder(path, weights=False)
    found = [place] if place.is_file() else [place / n for n in MAIN_FILES if (place / n).exists()]
    if not found and all((place / name).exists() for name in byte_pairs.FILES):
        found = [place / byte_pairs.FILES[0]]
    if not found:
        return None
    return (JsonTokenizer if found[0].suffix == ".json" else PieceTokenizer)(found[0])
