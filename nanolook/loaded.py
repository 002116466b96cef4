"""`nanolook.load`: a checkpoint that is ready to write, as generate.py would run it."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanolook import inspection
from nanolook.checkpoint import load_model
from nanolook.cli.drafting import find_drafter
from nanolook.config import CACHE_FORMATS, DTYPES, WEIGHT_FORMATS
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling, Token
from nanolook.decoding.prompts import Prompt, prompt_ids
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.errors import UserError, notice_once, require
from nanolook.hardware import pick_device, pick_dtype
from nanolook.kernels.fast_paths import fast_paths, usable
from nanolook.model import Llama
from nanolook.quantizing import load_quantized
from nanolook.rows import Layer
from nanolook.storage.folder import generation_settings
from nanolook.storage.generation_config import note_unapplied
from nanolook.storage.hub import at_revision, find_folder
from nanolook.storage.weights import has_adapter
from nanolook.text.chat import ChatTemplate
from nanolook.text.conversations import Conversation, prompt_in
from nanolook.text.template import Message
from nanolook.text.tokenizer import Tokenizer, load_tokenizer

_LIMITS = {
    "length": "the token limit; raise max_new_tokens for more",
    "context": "the model's context",
}


class Loaded:
    """The methods that generate take the keywords of `Sampling`."""

    def __init__(self, model: Llama, tokenizer: Tokenizer | None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._turn = threading.RLock()  # the decoder does one run at a time

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own decoder, since a decoder's recordings point into this model."""
        own = ("decoder", "_template", "_turn")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turn=threading.RLock())

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.model, self.tokenizer, Adaptive())

    @cached_property
    def _template(self) -> ChatTemplate:
        if self.tokenizer is None:
            raise UserError("chat needs a tokenizer, and the checkpoint has none")
        return ChatTemplate(self.tokenizer)

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[Token]:
        tokens = self.decoder.stream(prompt, Sampling(**sampling))

        def next_token() -> Token | None:
            with self._turn:
                return next(tokens, None)

        return (token for token in iter(next_token, None))  # a generator, so that it can be closed

    def generate(self, prompt: Prompt, **sampling: Any) -> str:
        """The text that follows the prompt."""
        require(self.tokenizer, "the checkpoint has no tokenizer; call stream() for ids")
        is_many = not isinstance(prompt, str) and any(
            isinstance(each, str | dict | list) for each in prompt
        )
        require(
            not is_many, "give one prompt; chat() takes messages, and decoder.generate() a list"
        )
        with self._turn:
            (done,) = self.decoder.generate([prompt], Sampling(**sampling))
        if done.finish in _LIMITS:
            notice_once(f"note: a text ended at {_LIMITS[done.finish]}")
        return done.text

    def chat(
        self,
        messages: str | Sequence[Message],
        tools: list[Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> str:
        """The answer to one question, or to a conversation."""
        template = self._template
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        record = {"messages": list(turns), "tools": tools}
        asked = prompt_in(record | {"chat_template_kwargs": chat_template_kwargs})
        if not isinstance(asked, Conversation):
            raise UserError("messages is empty; give a question, or a list of messages")
        prompt = template.encode(asked.messages, asked.tools, asked.variables)
        return self.generate(prompt, **{"eos": template.ending(self.decoder.eos)} | sampling)

    def hidden_states(
        self, prompt: Prompt, layers: Iterable[Layer] | None = None
    ) -> dict[Layer, Tensor]:
        """Each layer's output [T, C] for the prompt's tokens, and under "final" the last norm's."""
        with self._turn:
            states = inspection.hidden_states(self.model, self._ids(prompt), layers)
        return {layer: each[0] for layer, each in states.items()}

    def attention_maps(
        self, prompt: Prompt, layers: Iterable[int] | None = None
    ) -> dict[int, Tensor]:
        """Each layer's attention weights [heads, queries, keys] among the prompt's tokens."""
        with self._turn:
            maps = inspection.attention_maps(self.model, self._ids(prompt), layers)
        return {layer: each[0] for layer, each in maps.items()}

    def _ids(self, prompt: Prompt) -> Tensor:
        return torch.tensor([prompt_ids(prompt, self.model.config, self.tokenizer)])


def load(
    name: str | Path | None = None,
    revision: str | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    kernels: str = "auto",
    drafter: Drafter | str | None = None,
    *,
    weights: str = "float",
    cache: str = "float",
    allow_changed_model: bool = False,
) -> Loaded:
    """From a folder or a hub id; by default, the newest run under out/.

    The drafter is an object or a `module:Class`. By default it is `auto`. `weights` may be int8 or
    int4, and `cache` int8, which change the model's output a little.
    """
    drafter = find_drafter(drafter)() if isinstance(drafter, str) else drafter
    require(
        isinstance(drafter, Drafter | None),
        f"drafter is {drafter!r}; give an instance of Drafter, such as Lookahead()",
    )
    dtype = str(dtype).removeprefix("torch.")
    for what, value, known in (
        ("dtype", dtype, ("auto", *DTYPES)),
        ("weights", weights, WEIGHT_FORMATS),
        ("cache", cache, CACHE_FORMATS),
    ):
        require(value in known, f"{what} is {value!r}; use {' or '.join(known)}")
    name = at_revision(name, revision)
    how = {"decoding": True, "answers": True, "allow_changed_model": allow_changed_model}
    loaded = Loaded(*load_tuned(name, dtype, device, kernels, weights, cache, **how))
    if drafter is not None:
        loaded.decoder = Decoder(loaded.model, loaded.tokenizer, drafter)
    return loaded


def load_tuned(
    name: str | Path | None,
    dtype: str,
    device: str | torch.device,
    kernels: str,
    weights: str = "float",
    cache: str = "float",
    *,
    decoding: bool,
    answers: bool = False,
    allow_changed_model: bool = False,
) -> tuple[Llama, Tokenizer | None]:
    """If the model `answers` the user, as a draft does not, its sampling settings get a note."""
    device = pick_device(device)
    fast = fast_paths(kernels, device)  # a mistake fails before any download
    folder = find_folder(name)
    if dtype == "auto" and has_adapter(folder):
        dtype = "float32"  # on a GPU too, since 16 bits would round much of a small update away
    # 16 bits pay only when packed: PyTorch's own 16-bit matmuls are slow on most CPUs.
    as_stored = decoding and dtype == "auto" and "pack" in usable(fast)
    wanted = None if as_stored else pick_dtype(dtype, device)
    if weights == "float":
        model = load_model(folder, wanted, device, allow_changed_model=allow_changed_model)
        tokenizer = load_tokenizer(folder)
    else:
        tokenizer = load_tokenizer(folder)
        model = load_quantized(folder, weights, tokenizer, wanted, kernels, allow_changed_model)
        model.to(device)
    if tokenizer:
        tokenizer.require_fits(model.config.vocab_size)
    if answers:
        note_unapplied(generation_settings(folder))
    return tune(model, kernels, cache), tokenizer
