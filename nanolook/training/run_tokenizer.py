"""A run's tokenizer: the one that it saved, was given or starts from, or else a new one."""

import io
import shutil
from collections.abc import Iterator
from pathlib import Path

import sentencepiece

from nanolook.config import Config, ModelConfig
from nanolook.errors import UserError, first_line, notice, require
from nanolook.storage.files import replacing
from nanolook.text.declared import CONFIG, MAIN_FILES
from nanolook.text.tokenizer import PieceTokenizer, Tokenizer, load_tokenizer
from nanolook.training.changes import HINT
from nanolook.training.corpus import tokenizer_sample
from nanolook.training.data import training_files
from nanolook.training.out_dir import OutDir, Record


def choose_tokenizer(config: Config, files: OutDir, start: Path | None, leads: bool) -> Tokenizer:
    data = config.data
    name = data.tokenizer or start
    given = _load(name) if name else None
    if files.resumed:
        return _saved(files, files.resumed, given)
    if given:
        files.require_outside(given.folder)
        return given
    if not leads:  # the leader has just trained it
        return _load(files.scratch)
    size = config.model.get("vocab_size", ModelConfig.vocab_size)
    sample = tokenizer_sample(training_files(data), data.text_key)
    shutil.rmtree(files.scratch, ignore_errors=True)
    return train_tokenizer(iter(sample), size, files.scratch)


def _saved(files: OutDir, record: Record, given: Tokenizer | None) -> Tokenizer:
    """The run's own copy, with any edits. Another stands in only to bring files that it lacks."""
    copies = list(filter(None, [load_tokenizer(files.folder), given]))
    best = load_tokenizer(files.folder / "best")
    if best and best.fingerprint == record["tokenizer"]:
        copies.append(best)
    require(copies, f"{files.folder} has lost its tokenizer; set data.tokenizer")
    for each in copies:
        same = each.fingerprint == record["tokenizer"]
        require(same, f"{files.path} has another tokenizer than {each.path}; {HINT}")
    fuller = [each for each in copies if each.files.items() >= copies[0].files.items()]
    tokenizer = max(fuller, key=lambda each: len(each.files))
    forms = [given.files, given.completed_files(files.folder)] if given else []
    if given and not any(each.items() <= tokenizer.files.items() for each in forms):
        notice(f"note: the run keeps its tokenizer's settings, not those in {given.folder}")
    return tokenizer


def _load(name: str | Path) -> Tokenizer:
    tokenizer = load_tokenizer(name)
    if tokenizer is None:
        raise UserError(f"{name} has no {' or '.join(MAIN_FILES)}; set data.tokenizer")
    return tokenizer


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
    with replacing(folder / "tokenizer.model") as partial:
        partial.write_bytes(model.getvalue())
    (folder / CONFIG).unlink(missing_ok=True)
    PieceTokenizer(folder / "tokenizer.model").save(folder)  # with its settings written out
    return PieceTokenizer(folder / "tokenizer.model")
