"""Give a pretrained model a new KV-sharing layout. Fine-tune it afterwards with train.init_from."""

import tempfile
from pathlib import Path

from nanolook.errors import Parser, command, notice, require
from nanolook.layout import NOTATIONS
from nanolook.storage.paths import making, user_path


@command
def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--ckpt", required=True, help="a folder or a hub id")
    add("--out", required=True, type=user_path, help="a new folder")
    add("--layer-types", required=True, help="a name such as lasagna-bottom-15, or with --sharing")
    add("--sharing", choices=NOTATIONS, help="the notation of --layer-types")
    add("--sliding-window", type=int, default=4096)
    add("--kv", choices=("average", "copy"), default="average",
        help="a producer's K/V weights: the mean over its readers, or its own")  # fmt: skip
    args = parser.parse_args(argv)
    out = args.out
    require(not out.exists() or not any(out.iterdir()), f"{args.out} is in use; name a new folder")

    import torch

    from nanolook import checkpoint
    from nanolook.cli.summary import describe
    from nanolook.storage.hub import find_folder
    from nanolook.storage.weights import read_weights
    from nanolook.text.tokenizer import load_tokenizer

    folder = find_folder(args.ckpt)
    old = checkpoint.read_config(folder)
    new = old.with_layout(
        sharing=args.sharing, layer_types=args.layer_types, sliding_window=args.sliding_window
    )
    slides = any(role.window for role in new.layout.roles)
    require(
        slides or not parser.given(args, "--sliding-window"),
        "--sliding-window does nothing here: no entry of --layer-types ends in s",
    )
    weights = read_weights(folder)
    with checkpoint.naming_checkpoint(folder):
        weights = checkpoint.rewire(weights, old, new, args.kv)
        floats = (w.dtype for w in weights.values() if w.is_floating_point() and w.itemsize > 1)
        dtype = next(floats, torch.float32)
        weights = checkpoint.build_model(new, weights, dtype, torch.device("cpu")).state_dict()
    with making(out), tempfile.TemporaryDirectory(".partial", dir=out) as scratch:
        checkpoint.save_checkpoint(Path(scratch), new, weights, load_tokenizer(folder))
        for file in Path(scratch).iterdir():
            file.rename(out / file.name)
    notice(f"{describe(new, dtype)}\ncheckpoint in {args.out}")


if __name__ == "__main__":
    main()
