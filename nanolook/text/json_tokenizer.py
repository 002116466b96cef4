"""A tokenizer.json, or a vocab.json with its merges.txt, run by the `tokenizers` library."""

import itertools
import re
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

from nanolook.errors import parsing, require
from nanolook.storage.files import require_text
from nanolook.text import declared
from nanolook.text.base import CONTROL, MISTRALS, NOT_A_TOKENIZER, SPACE_MARK, Tokenizer
from nanolook.text.declared import Added

_SETS_PREFIX_SPACE = ("GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer")


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with parsing(path, NOT_A_TOKENIZER):
            text = self.files["tokenizer.json"].decode("utf-8-sig")
            self.backend = tokenizers.Tokenizer.from_str(text)
            self.backend.no_truncation()
            self.backend.no_padding()
            probe = self.backend.encode("a")
        # As in transformers, the post-processor decides on BOS, whatever add_bos_token says.
        leading_specials = list(itertools.takewhile(bool, probe.special_tokens_mask))
        self.prefix = probe.ids[: len(leading_specials)]
        if self.prefix:
            self.settings.setdefault("bos_token", probe.tokens[0])
        self._base_size = self.backend.get_vocab_size(with_added_tokens=False)
        is_byte_level = self.backend.token_to_id("<0x00>") is None
        if self._spacing and not is_byte_level:
            self._use_llama_spacing(self._spacing)
        elif self._declares_prefix_space():
            self._use_prefix_space(bool(self.settings.get("add_prefix_space")))
        self._add_declared()
        self.size = max(self.backend.get_vocab().values(), default=-1) + 1
        require(self.size, f"{path} holds no token; {NOT_A_TOKENIZER}")
        added = self.backend.get_added_tokens_decoder()
        self.added = {token.content: i for i, token in added.items()}
        self.special = {token.content: i for i, token in added.items() if token.special}
        unknown = getattr(self.backend.model, "unk_token", self.spelling("unk"))
        self._unknown_id = self.special.get(unknown)

    def _use_llama_spacing(self, scheme: str) -> None:
        steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        if scheme != "never":
            steps.append(decoders.Strip(" ", left=1))
        self.backend.normalizer = None
        self.backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
        self.backend.decoder = decoders.Sequence(steps)
        self.rules.append(scheme)

    def _declares_prefix_space(self) -> bool:
        """Whether transformers follows add_prefix_space, and not what the file itself says."""
        family = self._model.get("model_type")
        is_qwen = family == "qwen2" or (family == "qwen3" and not self._class)
        if is_qwen and self.settings.get("add_prefix_space") is not None:
            return True  # transformers chooses their class by the model
        return str(self._class).startswith(_SETS_PREFIX_SPACE) and family not in MISTRALS

    def _use_prefix_space(self, wanted: bool) -> None:
        whole = self.backend.pre_tokenizer
        steps: Any = whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]
        for step in steps:
            if isinstance(step, pre_tokenizers.ByteLevel) and step.add_prefix_space != wanted:
                step.add_prefix_space = wanted
                self.rules.append({"add_prefix_space": wanted})
                self._class = self._class or "Qwen2Tokenizer"  # so that it is saved with the class

    def _add_declared(self) -> None:
        found = self.backend.get_added_tokens_decoder()
        own = [Added(id=i, **token.__getstate__()) for i, token in found.items()]
        tokens = declared.added_tokens(self.folder, self.settings, own)
        known = set(own)
        self.rules += [asdict(token) for token in tokens if token not in known]
        self.marking = [self.prefix]
        # The file's own tokens are added again, since the normalizer may have been replaced.
        flags = [{k: v for k, v in asdict(token).items() if k != "id"} for token in tokens]
        self.backend.add_tokens([tokenizers.AddedToken(**each) for each in flags])

    def _encode_words(self, text: str) -> list[int]:
        return self._encode(self.backend, text, specials_as_text=True)

    def encode_marked(self, text: str) -> list[int]:
        return self._encode(self.backend, text, specials_as_text=False)

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
        """A copy of the backend in which each special token has a random alias that is not special.

        The library reads either all special tokens as text or none, so this lets it read some.
        """
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        aliases = {text: f"<{uuid.uuid4().hex}>" for text in self.special}
        tokens = [
            tokenizers.AddedToken(
                aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            for token in self.backend.get_added_tokens_decoder().values()
            if token.special
        ]
        backend.add_tokens(tokens)
        return backend, aliases

    def _encode_controls(self, text: str) -> list[int]:
        backend, aliases = self._aliased
        controls = re.compile(f"{CONTROL}({self.special_pattern.pattern})")
        text = controls.sub(lambda match: aliases[match[1]], text).replace(CONTROL, "")
        ids = self._spelled_out(self._encode(backend, text, specials_as_text=True))
        originals = {backend.token_to_id(aliases[token]): i for token, i in self.special.items()}
        return [originals.get(i, i) for i in ids]

    def _encode(
        self, backend: tokenizers.Tokenizer, text: str, specials_as_text: bool
    ) -> list[int]:
        backend.encode_special_tokens = specials_as_text
        require_text(text, "the text")
        with parsing(self.path):  # some faults in the file show only on some texts
            return backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    def spellings(self) -> dict[str, int]:
        return self.backend.get_vocab()
