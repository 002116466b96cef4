"""Give a pretrained model a new KV-sharing layout. Fine-tune it afterwards with train.init_from."""

import shutil
from dataclasses import replace
from pathlib import Path

from nanolook.errors import Parser, command, notice, require
from nanolook.layout import NOTATIONS


@command
def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--ckpt", required=True, help="a folder or a hub id")
    add("--out", required=True, type=Path, help="a new folder")
    add("--layer-types", required=True, help="a name such as lasagna-bottom-15, or with --sharing")
    add("--sharing", choices=NOTATIONS, help="the notation of --layer-types")
    add("--sliding-window", type=int, default=4096)
    add("--kv", choices=("average", "copy"), default="average",
        help="a producer's K/V weights: the mean over its readers, or its own")  # fmt: skip
    args = parser.parse_args(argv)
    out = args.out.resolve()
    require(not out.exists() or not any(out.iterdir()), f"{args.out} is in use; name a new folder")

    import torch

    from nanolook import checkpoint
    from nanolook.cli.summary import describe
    from nanolook.storage.hub import find_folder
    from nanolook.text.tokenizer import load_tokenizer

    folder = find_folder(args.ckpt)
    old = replace(checkpoint.read_config(folder), eos_token_id=checkpoint.stop_tokens(folder))
    new = old.with_layout(
        sharing=args.sharing, layer_types=args.layer_types, sliding_window=args.sliding_window
    )
    weights = checkpoint.rewire(checkpoint.read_weights(folder), old, new, args.kv)
    dtype = next(iter(weights.values())).dtype
    model = checkpoint.build_model(new, weights, dtype, torch.device("cpu"))
    try:
        checkpoint.save_checkpoint(out, new, model.state_dict(), load_tokenizer(folder))
    except BaseException:
        shutil.rmtree(out, ignore_errors=True)
        raise
    notice(f"{describe(new, dtype)}\ncheckpoint in {args.out}")


if __name__ == "__main__":
    main()
