"""Flags that several scripts share, and what they build. Importing this does not import torch."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nanolook.config import DTYPES, ModelConfig
from nanolook.errors import UserError, require
from nanolook.storage.files import read_json_lines, require_text

if TYPE_CHECKING:
    from nanolook.decoding.decode import Prefill
    from nanolook.kvcache import Streaming
    from nanolook.model import Llama
    from nanolook.text.tokenizer import Tokenizer

SINK = 4  # tokens, as StreamingLLM advises


def add_device_flags(parser: ArgumentParser, dtype: str = "auto") -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--dtype", choices=("auto", *DTYPES), default=dtype,
        help="auto: bfloat16 on CUDA; on a CPU, as stored to decode, else float32")  # fmt: skip
    add("--device", default="auto", help="cpu, cuda or cuda:N")
    add("--kernels", default="auto", help="auto, triton, torch, or a list such as rmsnorm,pack")


def add_model_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ckpt", nargs="?", help="a folder or a hub id; default: the newest run under out/"
    )
    add_device_flags(parser)
    add = parser.add_argument_group("cache").add_argument
    add("--window", type=int, help="see only this many recent tokens: endless, in constant memory")
    add("--sink", type=int, help=f"with --window, also see this many first tokens; default {SINK}")
    add("--sequential", action="store_true", help="cyclic layouts: read text token by token")
    add("--tolerance", type=float, default=0.0, help="cyclic layouts: end passes at this change")


def streaming_of(args: Namespace) -> Streaming | None:
    from nanolook.kvcache import Streaming

    require(args.sink is None or args.window is not None, "--sink needs --window too")
    if args.window is None:
        return None
    return Streaming(SINK if args.sink is None else args.sink, args.window)


def prefill_of(args: Namespace) -> Prefill:
    from nanolook.decoding.decode import Prefill

    both = args.sequential and args.tolerance
    require(not both, "--sequential takes no passes for --tolerance to end; drop one")
    return Prefill(sequential=args.sequential, tolerance=args.tolerance)


def require_effect(prefill: Prefill, config: ModelConfig) -> None:
    """Refuses the flags that this model would ignore."""
    flag = "--sequential" if prefill.sequential else "--tolerance" if prefill.tolerance else None
    require(
        not flag or config.layout.spans,
        f"{flag} is for cyclic layouts; this one is exact in one pass, so drop it",
    )
    require(
        not (prefill.tolerance and config.use_sequential),
        "this model sets use_sequential, and takes no passes for --tolerance to end; drop it",
    )


def load(
    args: Namespace, decoding: bool = False
) -> tuple[Llama, Tokenizer | None, tuple[int, ...]]:
    """The tuned model, its tokenizer, and the ids that end a text."""
    from nanolook.checkpoint import load_model
    from nanolook.decoding.tuning import tune
    from nanolook.hardware import pick_device, pick_dtype
    from nanolook.kernels.ops import fast_paths, usable
    from nanolook.storage.hub import find_folder
    from nanolook.text.tokenizer import load_tokenizer

    device = pick_device(args.device)
    fast = fast_paths(args.kernels, device)  # a mistake fails before any download
    folder = find_folder(args.ckpt)
    # Only packed weights: PyTorch's own 16-bit products are slow on most CPUs, and round more.
    as_stored = decoding and args.dtype == "auto" and "pack" in usable(fast)
    model = load_model(folder, None if as_stored else pick_dtype(args.dtype, device), device)
    tokenizer = load_tokenizer(folder)
    if tokenizer:
        tokenizer.require_fits(model.config.vocab_size)
    return tune(model, args.kernels), tokenizer, model.config.eos_token_id


def read_prompts(path: Path) -> list[tuple[str, str | list[int], str]]:
    """For each line: its place, its text or ids, and its category."""
    prompts: list[tuple[str, str | list[int], str]] = []
    for where, record in read_json_lines(path):
        text = record.get("prompt")
        ids = record.get("ids")
        category = str(record.get("category", "other"))
        require(text is None or ids is None, f'{where}: has both "prompt" and "ids"; keep one')
        if isinstance(text, str):
            prompts.append((where, require_text(text, where), category))
        elif isinstance(ids, list) and all(type(token) is int for token in ids):
            prompts.append((where, ids, category))
        else:
            raise UserError(f'{where}: needs "prompt" (text) or "ids" (a list of whole numbers)')
    require(prompts, f'{path} holds no prompt; write one {{"prompt": "..."}} a line')
    return prompts
