"""A tokenizer.json, or a vocab.json with its merges.txt, run by the `tokenizers` library."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import tokenizers
from tokenizers import decoders, pre_tokenizers

from nanolook.errors import parsing, require
from nanolook.storage.files import require_text
from nanolook.text import declared
from nanolook.text.base import NOT_A_TOKENIZER, SPACE_MARK, Tokenizer
from nanolook.text.declared import Added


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
        self._prefix = probe.ids[: len(leading_specials)]
        if self._prefix:
            self.settings.setdefault("bos_token", probe.tokens[0])
        self._base_size = self.backend.get_vocab_size(with_added_tokens=False)
        is_byte_level = self.backend.token_to_id("<0x00>") is None
        if self._spacing and not is_byte_level:
            self._use_llama_spacing(self._spacing)
        self._add_declared()
        self.size = max(self.backend.get_vocab().values(), default=-1) + 1
        require(self.size, f"{path} holds no token; {NOT_A_TOKENIZER}")
        added = self.backend.get_added_tokens_decoder()
        self.added = {token.content: i for i, token in added.items()}
        self.special = {token.content: i for i, token in added.items() if token.special}

    def _use_llama_spacing(self, scheme: str) -> None:
        steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        if scheme != "never":
            steps.append(decoders.Strip(" ", left=1))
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
        self.marking = [self._prefix]
        # The file's own tokens are added again, since the normalizer may have been replaced.
        flags = [{k: v for k, v in asdict(token).items() if k != "id"} for token in tokens]
        self.backend.add_tokens([tokenizers.AddedToken(**each) for each in flags])

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, specials_as_text=True)

    def encode_marked(self, text: str) -> list[int]:
        return self._encode(text, specials_as_text=False)

    def _encode(self, text: str, specials_as_text: bool) -> list[int]:
        self.backend.encode_special_tokens = specials_as_text
        require_text(text, "the text")
        with parsing(self.path):  # some faults in the file show only on some texts
            return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    def spellings(self) -> dict[str, int]:
        return self.backend.get_vocab()
