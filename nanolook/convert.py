"""Give a pretrained model a KV-sharing layout. --fit keeps it usable; then distil it."""

from __future__ import annotations

import shutil
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from nanolook.cli import options
from nanolook.config import MAX_SIZE, ModelConfig, at_least, at_most
from nanolook.errors import Parser, UserError, command, notice, require
from nanolook.layout import NOTATIONS
from nanolook.storage.paths import making, output_file, user_path

if TYPE_CHECKING:  # the real imports come after parsing, so that --help answers at once
    from torch import Tensor

    from nanolook.conversion.fit import Fitted
    from nanolook.model import Llama
    from nanolook.text.tokenizer import Tokenizer

FIT_TOKENS = 32768
WINDOW = 4096
UNFITTED = (
    "note: the weights were not made for this layout; unfitted as CLA or YOCO, SmolLM2-135M's "
    "perplexity goes from 19 to over 10,000"
)
TRAIN_IT = "train it with train.init_from, train.teacher and model.layer_types"


def _parse(argv: list[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--ckpt", required=True, help="a folder or a hub id")
    options.add_revision_flag(parser)
    add("--out", required=True, type=user_path, help="a new folder; with --samples, a new .jsonl")
    add("--format", choices=("transformers", "lckv"),
        help="who else is to read it; default: transformers")  # fmt: skip
    add = parser.add_argument_group("the layout").add_argument
    add("--layer-types", help="a name such as lasagna-bottom-15, or with --sharing")
    add("--sharing", choices=NOTATIONS, help="the notation of --layer-types")
    add("--sliding-window", type=int, help=f"default: the model's own, or {WINDOW}")
    add("--producers", type=int, metavar="P", help="with --fit: choose the P layers that keep K/V")
    add("--kv", choices=("average", "copy"),
        help="a producer's K/V weights: its readers' mean (default), or its own")  # fmt: skip
    add = parser.add_argument_group("fitting").add_argument
    add("--fit", nargs="?", const=True, metavar="FILE", help="on a corpus, or on its own samples")
    add("--tokens", type=int, default=FIT_TOKENS, help=f"to fit on; default {FIT_TOKENS}")
    add("--text-key", default="text", help="the field of a record in FILE")
    add("--samples", type=int, metavar="TOKENS", help="only write its own samples, as a corpus")
    add("--seed", type=int, default=0)
    add("--device", default="auto", help="cpu, cuda or cuda:N")
    args = parser.parse_args(argv)

    at_least(1, args, "producers tokens samples")
    at_least(0, args, "seed")
    if args.layer_types is None and args.sliding_window == WINDOW:  # as good as not given
        args.sliding_window = None
    at_most(MAX_SIZE, args, "tokens")
    at_most(2**63 - 1, args, "seed")
    fits = args.fit is not None
    named = args.layer_types is not None
    require(args.fit != "", "--fit names no file; give one, or --fit alone")
    require(not (named and args.producers), "--producers chooses the --layer-types; drop one")
    shaping = "--format --layer-types --sharing --sliding-window --producers --kv --fit --tokens"
    for flags, is_used, why in (
        (shaping, not args.samples, "does nothing with --samples; drop it"),
        ("--producers --tokens", fits, "needs --fit too"),
        ("--seed --device", fits or args.samples, "needs --fit or --samples too"),
        ("--text-key", isinstance(args.fit, str), "needs --fit FILE too"),
        ("--sharing --kv --sliding-window", named, "needs --layer-types too"),
        ("--fit", named or args.producers, "needs --producers or --layer-types too"),
    ):
        given = parser.given(args, flags)
        require(is_used or not given, f"{given} {why}")
    require(not (fits and args.kv == "average"), "--fit keeps a producer's own K/V; drop --kv")
    has_job = named or args.producers or args.samples or args.format
    require(has_job, "give --producers P --fit, or --layer-types, --format or --samples")
    out = args.out
    if args.samples:
        require(out.suffix == ".jsonl", f"{out}: samples are JSON Lines; name a .jsonl file")
        require(not output_file(out).exists(), f"{out} is in use; name a new file")
    else:
        _require_unused(out)
    return args


def _require_unused(out: Path) -> None:
    is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(is_free, f"{out} is in use; name a new folder")


@command
def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    out = args.out

    import torch

    from nanolook import checkpoint
    from nanolook.cli.summary import describe
    from nanolook.conversion.samples import write_samples
    from nanolook.storage.hub import find_folder
    from nanolook.storage.weights import read_weights
    from nanolook.text.tokenizer import load_tokenizer

    folder = find_folder(options.checkpoint_of(args))
    tokenizer = load_tokenizer(folder)
    if args.samples:
        write_samples(out, _sampling_model(args, folder), tokenizer, args.samples, args.seed)
        notice(f"samples in {out}")
        return
    old = checkpoint.read_config(folder)
    new = _named_layout(args, old)
    weights = read_weights(folder)
    floats = (w.dtype for w in weights.values() if w.is_floating_point() and w.itemsize > 1)
    dtype = next(floats, torch.float32)
    cast = dtype if args.layer_types or args.fit else None

    def checked(config: ModelConfig, weights: dict[str, Tensor], kv: str) -> dict[str, Tensor]:
        with checkpoint.naming_checkpoint(folder):
            weights = checkpoint.rewire(weights, old, config, kv)
            return checkpoint.build_model(config, weights, cast, torch.device("cpu")).state_dict()

    with making(out):
        output_file(out / "config.json")  # a folder that cannot be written fails before the work
        fitted = None
        if args.fit:
            weights = checked(old, weights, "copy")
            new, fitted = _fit(args, folder, tokenizer, weights, old, new)
            weights = weights | fitted.weights
        weights = checked(new, weights, "copy" if fitted else args.kv or "average")
        _require_unused(out)  # a fit takes minutes
        with tempfile.TemporaryDirectory(".partial", dir=out) as name:
            scratch = Path(name)
            checkpoint.save_checkpoint(scratch, new, weights, tokenizer, lckv=args.format == "lckv")
            for file in folder.glob("generation_config.json"):
                shutil.copyfile(file, scratch / file.name)
            for file in scratch.iterdir():
                file.rename(out / file.name)
    notice(f"{describe(new, dtype)}\ncheckpoint in {out}")
    if fitted:
        _report(old, new, fitted)
    elif old.layout.roles != new.layout.roles:
        can_fit = old.standard and not new.layout.spans
        notice(f"{UNFITTED}; {'add --fit' if can_fit else TRAIN_IT}")


def _named_layout(args: Namespace, old: ModelConfig) -> ModelConfig:
    """Or the old one, if none is named. All that a fit would refuse is refused here."""
    new = old
    if args.layer_types is not None:
        window = {} if args.sliding_window is None else {"sliding_window": args.sliding_window}
        new = old.with_layout(sharing=args.sharing, layer_types=args.layer_types, **window)
        require(
            any(role.window for role in new.layout.roles) or args.sliding_window in (None, WINDOW),
            "--sliding-window does nothing here: no entry of --layer-types ends in s",
        )
    require(
        args.format != "lckv" or old.model_type in ("llama", "mistral"),
        f"whyNLP/LCKV cannot run a {old.model_type}; drop --format lckv",
    )
    if args.fit:
        layers = old.num_hidden_layers
        require(old.standard, f"{args.ckpt} has a layout already; fit from its original")
        require(not new.layout.spans, f"--fit cannot work up through a cyclic layout; {TRAIN_IT}")
        at_most(layers, args, "producers")
    return new


def _sampling_model(args: Namespace, folder: Path) -> Llama:
    flags = Namespace(ckpt=folder, device=args.device, dtype="auto", kernels="auto")
    return options.load(flags, decoding=True)[0]


def _fit(
    args: Namespace,
    folder: Path,
    tokenizer: Tokenizer | None,
    weights: dict[str, Tensor],
    old: ModelConfig,
    new: ModelConfig,
) -> tuple[ModelConfig, Fitted]:
    from nanolook.conversion.choose import choose_layout, harms, sensitivities
    from nanolook.conversion.fit import fit
    from nanolook.conversion.layers import Layers
    from nanolook.conversion.text import file_text, own_text
    from nanolook.hardware import pick_device
    from nanolook.training.corpus import find_files

    device = pick_device(args.device)
    if args.fit is True:
        text = own_text(_sampling_model(args, folder), tokenizer, args.tokens, args.seed)
    elif tokenizer is None:
        raise UserError("--fit FILE needs a tokenizer, and the checkpoint has none; drop FILE")
    else:
        tokenizer.require_fits(old.vocab_size)
        files = find_files([args.fit])
        text = file_text(files, args.text_key, old, tokenizer, args.tokens, args.seed)
    length = text.rows[0].shape[1]
    pairs = zip(old.layout.roles, new.layout.roles, strict=True)
    if any(was.window != role.window and (role.window or 0) >= length for was, role in pairs):
        notice(f"note: rows have {length} tokens, so the window is neither fitted nor in the KL")
    layers = Layers(old, weights, device)
    gradients = sensitivities(layers, text.rows, args.seed)
    if args.producers:
        new = choose_layout(old, harms(layers, text.rows, gradients), args.producers)
    return new, fit(layers, new, text, gradients)


def _report(old: ModelConfig, config: ModelConfig, fitted: Fitted) -> None:
    from nanolook.kvcache import plan_rings

    context = config.max_position_embeddings
    held, before = (
        sum(ring.size for ring in plan_rings(each, context, room=1, spare=0).values())
        for each in (config, old)
    )
    saved = 1 - held / before
    print(f"layer_types {config.layout} (sharing: index)")
    print(f"cache saved {saved:.0%} at {context:,} tokens")
    print(f"KL {fitted.kl:.3f} nats a token from the original, on held-out text")
    print(f"same top token {fitted.agreement:.1%}")


if __name__ == "__main__":
    main()
