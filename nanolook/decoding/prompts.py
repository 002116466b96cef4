"""Checks and completes what a caller gives the decoder: prompts, and their settings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nanolook.config import ModelConfig
from nanolook.decoding.generation import Sampling
from nanolook.errors import UserError, require
from nanolook.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


def prompt_ids(prompt: Prompt, config: ModelConfig, tokenizer: Tokenizer | None) -> list[int]:
    """An empty prompt becomes BOS alone."""
    if isinstance(prompt, str) and prompt:
        if tokenizer is None:
            raise UserError("the checkpoint has no tokenizer; give the prompt as token ids")
        prompt = tokenizer.encode(prompt)
    ids = [int(token) for token in prompt] or [_bos(config, tokenizer)]
    if tokenizer:
        tokenizer.require_embedded(max(ids), config.vocab_size)
    for token in (min(ids), max(ids)):
        in_range = 0 <= token < config.vocab_size
        require(in_range, f"token id {token} is out of range; use 0 to {config.vocab_size - 1}")
    return ids


def _bos(config: ModelConfig, tokenizer: Tokenizer | None) -> int:
    if config.bos_token_id is not None:
        return config.bos_token_id
    if tokenizer and tokenizer.bos_id is not None:
        return tokenizer.bos_id
    raise UserError("the prompt is empty and the model has no BOS; give a prompt")


def ending_ids(config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """The ids that end a text. A checkpoint may declare its EOS in the tokenizer alone."""
    return config.ending_at(tokenizer.eos_id if tokenizer else None).eos_token_id


def sampling_for_each(
    prompts: Sequence[list[int]], sampling: Sampling | Sequence[Sampling] | None
) -> list[Sampling]:
    """Each prompt's settings. A prompt that comes again with the same ones gets a new sample."""
    sampling = sampling or Sampling()
    samplings = [sampling] * len(prompts) if isinstance(sampling, Sampling) else sampling
    require(len(samplings) == len(prompts), "give one Sampling, or one for each prompt")
    repeats = Counter[tuple[Sampling, tuple[int, ...]]]()
    numbered = []
    for prompt, own in zip(prompts, samplings, strict=True):
        key = own, tuple(prompt)
        numbered.append(replace(own, sample=own.sample + repeats[key]))
        repeats[key] += 1
    return numbered
