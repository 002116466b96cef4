"""Converts a byte-level BPE from vocab.json and merges.txt to the form of a tokenizer.json."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nanolook.errors import parsing

FILES = ("vocab.json", "merges.txt")
# How Qwen splits a text into words. The files do not say, and the default is GPT-2's way.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def as_json(folder: Path, is_qwen: bool, adds_space: bool) -> bytes:
    with parsing(f"{folder / FILES[0]} or {FILES[1]}"):
        whole = Tokenizer(models.BPE.from_file(*(str(folder / name) for name in FILES)))
    steps = [pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")] if is_qwen else []
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=not is_qwen)
    whole.pre_tokenizer = pre_tokenizers.Sequence([*steps, in_bytes])
    whole.decoder = decoders.ByteLevel()
    if is_qwen:
        whole.normalizer = normalizers.NFC()
    return whole.to_str().encode()
