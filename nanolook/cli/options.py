"""Flags that several scripts share, and what they build. Importing this does not import torch."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nanolook.config import DTYPES, ModelConfig
from nanolook.errors import UserError, require

if TYPE_CHECKING:
    from nanolook.decoding.prefill import Prefill
    from nanolook.kvcache import Streaming
    from nanolook.model import Llama
    from nanolook.text.tokenizer import Tokenizer

SINK = 4  # tokens, as StreamingLLM advises
_PREFILL_FLAGS = "sequential", "tolerance", "groups", "passes"


def add_device_flags(parser: ArgumentParser, dtype: str = "auto") -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--dtype", choices=("auto", *DTYPES), default=dtype,
        help="auto: 16 bits on a GPU; on a CPU, as stored to decode, else float32")  # fmt: skip
    add("--device", default="auto", help="cpu, cuda or cuda:N")
    add("--kernels", default="auto", help="auto, triton, torch, or a list such as rmsnorm,pack")


def add_revision_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", help="of a hub id: a branch, a tag or a commit")


def checkpoint_of(args: Namespace) -> str | Path | None:
    from nanolook.storage.hub import at_revision

    return at_revision(args.ckpt, getattr(args, "revision", None))


def add_model_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ckpt", nargs="?", help="a folder or a hub id; default: the newest run under out/"
    )
    add_revision_flag(parser)
    add_device_flags(parser)
    add = parser.add_argument_group("cache").add_argument
    add("--window", type=int, help="see only this many recent tokens: endless, in constant memory")
    add("--sink", type=int, help=f"with --window, also see this many first tokens; default {SINK}")
    add_prefill_flags(parser)


def add_prefill_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("prompts on cyclic layouts").add_argument
    add("--sequential", action="store_true", help="token by token: exact, and cheap in a batch")
    add("--groups", type=int, help="that take turns in a pass; default 8 on a CPU, 1 on a GPU")
    add("--passes", type=int, help="default: the model's m + b, or fewer with more groups")
    add("--tolerance", type=float, default=0.0, help="end the passes at this change")


def streaming_of(args: Namespace) -> Streaming | None:
    from nanolook.kvcache import Streaming

    require(args.sink is None or args.window is not None, "--sink needs --window too")
    if args.window is None:
        return None
    return Streaming(SINK if args.sink is None else args.sink, args.window)


def prefill_of(args: Namespace) -> Prefill:
    from nanolook.decoding.prefill import Prefill

    prefill = Prefill(**{name: getattr(args, name) for name in _PREFILL_FLAGS if name in args})
    first, *others = _flags_of(prefill) or [""]
    if first == "--sequential" and others:
        raise UserError(f"--sequential takes no passes for {others[0]} to change; drop one")
    return prefill


def _flags_of(prefill: Prefill) -> list[str]:
    return [f"--{name}" for name in _PREFILL_FLAGS if getattr(prefill, name)]


def require_effect(prefill: Prefill, config: ModelConfig) -> None:
    """Refuses the flags that this model would ignore."""
    for flag in _flags_of(prefill):
        require(
            config.layout.spans,
            f"{flag} is for cyclic layouts; this one is exact in one pass, so drop it",
        )
        require(
            flag == "--sequential" or not config.use_sequential,
            f"this model sets use_sequential, and takes no passes for {flag} to change; drop it",
        )


def load(
    args: Namespace, decoding: bool = False
) -> tuple[Llama, Tokenizer | None, tuple[int, ...]]:
    """The tuned model, its tokenizer, and the ids that end a text."""
    from nanolook.decoding.decode import ending_ids
    from nanolook.loaded import load_tuned

    name = checkpoint_of(args)
    model, tokenizer = load_tuned(name, args.dtype, args.device, args.kernels, decoding)
    return model, tokenizer, ending_ids(model, tokenizer)
