"""The drafting flags that generate.py and bench.py share. Importing this does not import torch."""

from __future__ import annotations

import inspect
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from nanolook.config import WEIGHT_FORMATS
from nanolook.errors import UserError, first_line, naming, require

if TYPE_CHECKING:
    from nanolook.drafters.draft import Drafter
    from nanolook.drafters.tables_file import Vocabulary
    from nanolook.model import Llama
    from nanolook.text.tokenizer import Tokenizer


def add_flags(add: Callable[..., Any]) -> None:
    add("--draft", metavar="CKPT", help="auto: a smaller model with the same tokenizer guesses too")
    add("--draft-weights", choices=WEIGHT_FORMATS, default="float",
        help="quantize the draft model, which leaves the output as it is")  # fmt: skip
    add("--drafter", metavar="module:Class", help="a subclass of Drafter, made with no arguments")


def vocabulary_of(name: object, model: Llama, tokenizer: Tokenizer | None) -> Vocabulary:
    """With no tokenizer, only the number of ids can be compared."""
    fingerprint = tokenizer.vocabulary_fingerprint if tokenizer else str(model.config.vocab_size)
    return {"name": str(name or "the newest run"), "fingerprint": fingerprint}


def load_draft(args: Namespace, model: Llama, tokenizer: Tokenizer | None) -> Llama:
    """On the device, and with the dtype and kernels, that `model` was asked to have."""
    from nanolook.loaded import load_tuned

    with naming("--draft"):
        require(args.draft, "name a folder or a hub id")
        draft, own = load_tuned(
            args.draft,
            args.dtype,
            args.device,
            args.kernels,
            args.draft_weights,
            decoding=True,
            allow_changed_model=args.allow_changed_model,
        )
        if own and tokenizer:
            is_alike = _ordinary_tokens(own, tokenizer) == _ordinary_tokens(tokenizer, own)
        else:  # only the number of ids can be compared
            is_alike = draft.config.vocab_size == model.config.vocab_size
        ours = args.ckpt or "the newest run"
        require(is_alike, f"{args.draft} has another tokenizer than {ours}; use one that shares it")
    return draft


def _ordinary_tokens(tokenizer: Tokenizer, other: Tokenizer) -> dict[str, int]:
    """Without the ids that either has added. Those may differ, since every guess is verified."""
    added = {*tokenizer.added.values(), *other.added.values()}
    return {text: i for text, i in tokenizer.spellings().items() if i not in added}


def find_drafter(name: str) -> type[Drafter]:
    """Imports `module:Class`, from the working folder too."""
    from nanolook.drafters.draft import Drafter

    with naming(f"--drafter {name}"):
        module, _, attribute = name.partition(":")
        require(
            attribute
            and all(map(str.isidentifier, module.split(".")))
            and not module.endswith(".py"),
            "use module:Class, as in examples.copy_drafter:CopyDrafter",
        )
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            found = resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"{first_line(error)}; check the name and the folder") from None
        is_drafter = isinstance(found, type) and issubclass(found, Drafter)
        require(is_drafter, "it is no subclass of nanolook.drafters.draft.Drafter")
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise UserError(f"{error}; give each argument a default") from None
    return found
