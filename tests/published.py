"""Checkpoints as others publish them: a Llama 2 sort of tokenizer, and a model of fixed words."""

import io
import itertools
import json
from functools import cache

import sentencepiece
import torch
import transformers

from nanolook.checkpoint import save_checkpoint
from nanolook.config import ModelConfig
from nanolook.model import Llama

SENTENCES = ["the kettle sings", "warm tea and the kettle", "steam rises and tea sings"]
SIZE = 320
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
LLAMA |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@cache
def pieces(*symbols, **how):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES * 9), model_writer=model, model_type="bpe",
        vocab_size=SIZE, byte_fallback=True, minloglevel=2, user_defined_symbols=[*symbols],
        **how,
    )  # fmt: skip
    return model.getvalue()


def ids_of(*words):
    found = sentencepiece.SentencePieceProcessor(model_proto=pieces()).piece_to_id
    ids = [word if isinstance(word, int) else found(word.replace(" ", "▁")) for word in words]
    assert all(ids)
    return ids


def added(*tokens):
    """As added_tokens_decoder has them, after the three usual ones."""
    usual = [{"content": text, "special": True} for text in ("<unk>", "<s>", "</s>")]
    flags = dict.fromkeys(["special", "lstrip", "rstrip", "single_word", "normalized"], False)
    places = itertools.chain(range(3), itertools.count(SIZE))
    return {str(i): flags | token for i, token in zip(places, [*usual, *tokens], strict=False)}


def write(folder, name, value):
    (folder / name).write_text(value if isinstance(value, str) else json.dumps(value))


def tokenizer_in(folder, kind="model", **settings):
    """As a `model`, or as a `json` of the older sort, which puts a space after every mark."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(pieces())
    if kind == "json":
        write(folder, "tokenizer_config.json", LLAMA)
        whole = json.loads(transformers.LlamaTokenizer.from_pretrained(folder)._tokenizer.to_str())
        steps = [{"type": "Prepend", "prepend": "▁"}]
        steps += [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        whole |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
        write(folder, "tokenizer.json", whole)
        (folder / "tokenizer.model").unlink()
    kept = {key: value for key, value in (LLAMA | settings).items() if value is not ...}
    write(folder, "tokenizer_config.json", kept)
    return folder


def sayer(folder, *words, vocab_size=SIZE + 1):
    """A model that follows each of these words with the next."""
    config = ModelConfig(vocab_size, 16, 16, 1, 2, initializer_range=0.0)
    weights = Llama(config).state_dict()
    weights["model.embed_tokens.weight"][:, -1] = 0.01
    for place, (word, following) in enumerate(itertools.pairwise(ids_of(*words))):
        weights["model.embed_tokens.weight"][word, place] = 1
        weights["lm_head.weight"][following, place] = 4
    save_checkpoint(folder, config, weights)
    return folder


def greedy(folder, ids, **how):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([ids]), max_new_tokens=9, **how)[0, len(ids) :].tolist()
