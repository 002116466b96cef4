"""Flags that several scripts share, and the objects that are built from them.

The imports inside functions keep `--help` from importing torch.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nanolook.config import CACHE_FORMATS, DTYPES, WEIGHT_FORMATS, ModelConfig
from nanolook.errors import Parser

if TYPE_CHECKING:
    from nanolook.decoding.prefill import Prefill
    from nanolook.kvcache import Streaming
    from nanolook.model import Llama
    from nanolook.text.tokenizer import Tokenizer

SINK = 4  # tokens, as StreamingLLM advises
PASS_FLAGS = "--tolerance --groups --passes"


def add_device_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--dtype", choices=("auto", *DTYPES), default="auto",
        help="auto is 16 bits on a GPU; on a CPU it is the stored dtype for decoding, "
        "and float32 otherwise")  # fmt: skip
    add("--device", default="auto", help="cpu, cuda or cuda:N")
    add("--kernels", default="auto", help="auto, triton, torch, or a list such as rmsnorm,pack")


def add_quantizing_flags(parser: ArgumentParser, several: bool = False) -> None:
    add = parser.add_argument_group("quantization, which changes the output a little").add_argument
    add("--weights", choices=WEIGHT_FORMATS, nargs="+" if several else None,
        default=["float"] if several else "float",
        help="default float, in --dtype; the others are rounded as they load")  # fmt: skip
    add("--cache", choices=CACHE_FORMATS, default="float", help="int8 takes half the memory")


def add_revision_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit of a hub id")


def add_changed_model_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--allow-changed-model", action="store_true",
        help="go on, though model.py computes something else than when it saved")  # fmt: skip


def add_model_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ckpt", nargs="?", help="a folder or a hub id; default: the newest run under out/"
    )
    add_revision_flag(parser)
    add_changed_model_flag(parser)
    add_device_flags(parser)
    add_quantizing_flags(parser)
    add = parser.add_argument_group("streaming, for endless text in constant memory").add_argument
    add("--window", type=int, help="the streaming window: attend to this many recent tokens only")
    add("--sink", type=int, help=f"also attend to this many first tokens; default {SINK}")
    add_prefill_flags(parser)


def add_prefill_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("prompts on cyclic layouts").add_argument
    add("--sequential", action="store_true", help="read token by token, which is exact")
    add("--groups", type=int, help="interleaved groups in a pass; default 8 on a CPU, 1 on a GPU")
    add("--passes", type=int, help="a fixed count; by default passes go on until K/V converge")
    add("--tolerance", type=float,
        help="end the passes once no token's K/V change by more; default 0.005")  # fmt: skip


def _refuse_unused(args: Namespace, flags: str, why: str) -> None:
    """These flags have the same defaults in every script, so a new parser can check them."""
    parser = Parser()
    add_model_flags(parser)
    parser.refuse_unused(args, flags, why)


def checkpoint_of(args: Namespace) -> str | Path | None:
    from nanolook.storage.hub import at_revision

    return at_revision(args.ckpt, args.revision)


def streaming_of(args: Namespace) -> Streaming | None:
    from nanolook.kvcache import Streaming

    if args.window is None:
        _refuse_unused(args, "--sink", "needs --window too")
        return None
    return Streaming(SINK if args.sink is None else args.sink, args.window)


def prefill_of(args: Namespace) -> Prefill:
    from nanolook.decoding.prefill import Prefill

    if args.sequential:
        _refuse_unused(args, PASS_FLAGS, "not with --sequential, which makes no passes; drop one")
    return Prefill(
        sequential=args.sequential, tolerance=args.tolerance, groups=args.groups, passes=args.passes
    )


def require_effect(prefill: Prefill, config: ModelConfig) -> None:
    """Refuses the prefill flags that this model would ignore."""
    flags = Namespace(**vars(prefill))
    if not config.layout.spans:
        why = "only for cyclic layouts; this one is exact in one pass, so drop it"
        _refuse_unused(flags, f"--sequential {PASS_FLAGS}", why)
    if config.use_sequential:
        why = "this model sets use_sequential, so it makes no passes; drop it"
        _refuse_unused(flags, PASS_FLAGS, why)


def load(
    args: Namespace, decoding: bool = False
) -> tuple[Llama, Tokenizer | None, tuple[int, ...]]:
    """The tuned model, its tokenizer, and the ids that end a text."""
    from nanolook.decoding.prompts import ending_ids
    from nanolook.loaded import load_tuned

    name = checkpoint_of(args)
    model, tokenizer = load_tuned(
        name,
        args.dtype,
        args.device,
        args.kernels,
        args.weights,
        args.cache,
        decoding=decoding,
        answers=decoding,
        allow_changed_model=args.allow_changed_model,
    )
    return model, tokenizer, ending_ids(model.config, tokenizer)
