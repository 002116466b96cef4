"""A model's own varied samples: text to fit it on, or to distil it on, when there is no other."""

import itertools
import json
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from nanolook.cli.progress import progress
from nanolook.config import MAX_SIZE
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling, Token
from nanolook.errors import UserError, notice
from nanolook.kvcache import bytes_per_cell
from nanolook.model import Llama
from nanolook.storage.new_outputs import creating
from nanolook.text.chat import ChatTemplate, has_template
from nanolook.text.tokenizer import Tokenizer
from nanolook.training.corpus import IDS_KEY

LENGTH = 256  # tokens; many short samples vary more than a few long ones
QUESTION = 48  # tokens, at most
TEMPERATURES = (0.7, 0.9, 0.8, 1.0)  # the lower ones repeat words, as real text does
DAY = date(2025, 1, 1)  # for templates that print the date, so that a seed repeats on any day
BATCH = 64
CACHE_BYTES = 2 << 30  # a large model gets a smaller batch


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    is_chat: bool


class SampleMaker:
    def __init__(self, model: Llama, tokenizer: Tokenizer | None, length: int, seed: int) -> None:
        self.length = length
        self.random = random.Random(seed)
        self.vocabulary = min(tokenizer.size if tokenizer else MAX_SIZE, model.config.vocab_size)
        bos = model.config.bos_token_id
        self.bos = [bos] if bos is not None and 0 <= bos < model.config.vocab_size else []
        layers = len(model.config.layout.producers)
        one_cache = 2 * length * layers * bytes_per_cell(model.config, model.dtype)
        self.decoder = Decoder(model, batch_size=max(1, min(BATCH, CACHE_BYTES // one_cache)))
        self.template: ChatTemplate | None = None
        self.before_question: list[int] = []
        if tokenizer and has_template(tokenizer):
            self._use_template(ChatTemplate(tokenizer))

    def _use_template(self, template: ChatTemplate) -> None:
        template.sandbox.globals["strftime_now"] = DAY.strftime
        # The tokens that two different questions have in common are the start of a user's turn.
        try:
            turns = [template.ask(word) for word in ("apple", "Zebra")]
        except UserError as error:
            notice(f"note: no sample will be a chat, since {str(error).rpartition(';')[0]}")
            return
        common = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*turns, strict=False))
        self.before_question = [token for token, _ in common]
        self.template = template

    def make(self, count: int) -> Iterator[Sample]:
        """Samples of `length` tokens each. If the model has a chat template, half are chats."""
        rounds = min(count, max(2, math.ceil(count / BATCH)))
        with progress("sampling", count * (self.length - 1), "tokens") as bar:
            for number in range(rounds):
                size = len(range(number, count, rounds))
                chats = self._chat_prompts(size // 2)
                prompts = chats + [self._plain_prompt() for _ in range(size - len(chats))]
                temperature = TEMPERATURES[number % len(TEMPERATURES)]
                settings = Sampling(self.length - 1, temperature, seed=self._seed(), eos=())
                texts = [list(prompt) for prompt in prompts]
                for event in self.decoder.run(prompts, settings):
                    if isinstance(event, Token):
                        texts[event.index].append(event.id)
                        bar.update()
                for index, text in enumerate(texts):
                    yield Sample(text[: self.length], index < len(chats))

    def _seed(self) -> int:
        return self.random.getrandbits(32)

    def _random_token(self) -> list[int]:
        """A model that chooses its own first token keeps to a few subjects."""
        return [self.random.randrange(self.vocabulary)]

    def _plain_prompt(self) -> list[int]:
        return self.random.choice([self.bos, []]) + self._random_token()

    def _chat_prompts(self, count: int) -> list[list[int]]:
        """The model writes the user's turn too, as in Magpie (arXiv 2406.08464)."""
        most = min(QUESTION, self.length // 4)
        if not (self.template and len(self.before_question) + most < self.length):
            return []
        starts = [self.random.choice([self._random_token(), []]) for _ in range(count)]
        prompts = [self.before_question + start for start in starts]
        written = self.decoder.generate(prompts, Sampling(most, 1.0, seed=self._seed()))
        decode = self.template.tokenizer.decode
        questions = [decode(start + new.ids) for start, new in zip(starts, written, strict=True)]
        return [self.template.ask(question.strip())[: self.length] for question in questions]


def write_samples(
    path: Path, model: Llama, tokenizer: Tokenizer | None, tokens: int, seed: int
) -> None:
    """Writes JSON Lines. A chat is written as ids, since a corpus's text has no special tokens."""
    length = max(2, min(LENGTH, model.config.max_position_embeddings // 2))
    maker = SampleMaker(model, tokenizer, length, seed)
    with creating(path) as partial, partial.open("w", encoding="utf-8") as file:
        for sample in maker.make(math.ceil(tokens / length)):
            # The embedding may have more rows than the tokenizer has tokens.
            record: dict[str, object] = {IDS_KEY: [i for i in sample.ids if i < maker.vocabulary]}
            if tokenizer and not sample.is_chat:
                record = {"text": tokenizer.decode(sample.ids)}
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
