"""How far a system's predictions are from those of the same checkpoint in float32: their KL.

As in llama.cpp's `llama-perplexity`, only the second half of each block of a text counts.
"""

import itertools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.benchmarks import llama_cpp
from nanolook.benchmarks.model_calls import prefiller
from nanolook.cli import options
from nanolook.errors import UserError, require
from nanolook.model import Llama
from nanolook.storage.files import read_lines
from nanolook.text.long_text import encode_long

BLOCK = 512  # tokens
BLOCKS = 8
MIN_BLOCK = 4
_LEAST = -16.0  # llama.cpp leaves out the tokens whose log-probability is this or less
_LEVELS = 65535


class Reference:
    def __init__(self, args: Namespace, prompts: list[list[int]]) -> None:
        """It reads --text, or else the prompts one after another."""
        exact = {"dtype": "float32", "weights": "float", "cache": "float"}
        model, tokenizer, _ = options.load(Namespace(**vars(args) | exact))
        parts: Iterator[list[int]] = iter(prompts)
        if args.text:
            if tokenizer is None:
                raise UserError("--text needs a tokenizer, and the checkpoint has none")
            parts = encode_long(tokenizer.encode_plain, read_lines(args.text))
        ids = list(itertools.islice(itertools.chain.from_iterable(parts), BLOCKS * BLOCK))
        self.size = min(BLOCK, model.config.context, len(ids))
        require(self.size >= MIN_BLOCK, "there are too few tokens for a KL; give a longer --text")
        starts = range(0, len(ids) - self.size + 1, self.size)[:BLOCKS]
        self.blocks = [ids[start : start + self.size] for start in starts]
        if tokenizer:
            tokenizer.require_embedded(max(ids), model.config.vocab_size)
            for block in self.blocks:  # llama.cpp starts each with BOS, if texts have one
                bos = tokenizer.encode("")[:1]
                block[: len(bos)] = bos
        self.log_probs = list(self._predictions(model))

    def _predictions(self, model: Llama) -> Iterator[Tensor]:
        """[tokens, V] for each block. They go through the cache, as a prompt does."""
        read = prefiller(model, self.size)
        for block in self.blocks:
            yield read(block[:-1], all_logits=True)[self.size // 2 :].float().log_softmax(1).cpu()

    def kl_of(self, model: Llama) -> float:
        pairs = zip(self._predictions(model), self.log_probs, strict=True)
        kls = [F.kl_div(*pair, reduction="batchmean", log_target=True) for pair in pairs]
        return float(torch.stack(kls).mean())

    def kl_of_gguf(self, program: str, gguf: Path, gpu: bool) -> float:
        with TemporaryDirectory() as folder:
            path = Path(folder, "reference")
            path.write_bytes(b"".join(self._for_llama_cpp()))
            return llama_cpp.mean_kl(program, gguf, gpu, path, self.size)

    def _for_llama_cpp(self) -> Iterator[bytes]:
        """Its sizes and ids, and for each token a scale, a least value, and 16-bit integers."""
        vocabulary = self.log_probs[0].shape[1]
        yield b"_logits_" + np.array([self.size, vocabulary, len(self.blocks)], np.int32).tobytes()
        yield np.array(self.blocks, np.int32).tobytes()
        header = np.array([-_LEAST / _LEVELS, _LEAST], np.float32)
        for log_probs in self.log_probs:
            padded = F.pad(log_probs.clamp(min=_LEAST), (0, vocabulary % 2), value=_LEAST)
            for row in ((padded - _LEAST) / header[0]).round().numpy():
                yield header.tobytes() + row.astype(np.uint16).tobytes()
