"""Checks the copy of the source in this folder, to which one of docs/recipes.md was applied."""

import json
import os
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from probe_edits import IDS, check_decoding, close

CYCLIC = {"sharing": "index", "layer_types": "0s_2_2_3", "sliding_window": 5, "forward_passes": 1}
LAYOUTS = {
    "attention_gate": [CYCLIC],
    "value_residual": [{"sharing": "index", "layer_types": "0_1_2_2"}, CYCLIC],
    "fused_kv": [{"layer_types": "pizza-bottom-2"}],
}


def check_every_mode(key, layout):
    from helpers import naive_logits, tiny_model
    from internals import Stepper

    from nanolook.decoding.prefill import Prefill
    from nanolook.decoding.tuning import tune
    from nanolook.kvcache import Streaming
    from nanolook.quantizing import quantize

    def make(**more):
        model = tiny_model(**{key: True}, **layout | more)
        for weight in model.parameters():
            if not weight.any():  # a new weight, which must have an effect here
                weight.data.normal_(std=0.5)
        return model

    plain = make()
    wanted = torch.stack([naive_logits(plain, ids) for ids in IDS.tolist()])
    close(plain(IDS, sequential=True), wanted)
    close(make(pass_groups=3, forward_passes=3)(IDS), wanted)  # enough passes to be exact
    tuned = tune(make())
    check_decoding(tuned, plain)
    quantized = tune(quantize(make(), "int8"), cache="int8")
    with torch.inference_mode():
        stream = Stepper(tuned, streaming=Streaming(1, 4), prefill=Prefill(chunk=2))
        close(stream.read(IDS[0].tolist()), naive_logits(plain, IDS[0].tolist(), 1, 4)[-1:])
        rounded = Stepper(quantized).read(IDS[0].tolist())
        assert (rounded - wanted[0, -1:]).norm() < 0.1 * wanted[0, -1:].norm()


def check_commands(key, job):
    from nanolook import convert, generate, train
    from nanolook.checkpoint import load_model

    training, generating = (shlex.split(line)[2:] for line in job["commands"])
    is_tuning = key != "fused_kv"
    line = [*training, *job["small"], *[f"train.init_from={job['trained']}"] * is_tuning]
    if is_tuning:  # with no update, it is the pretrained model
        train.main([*line, "train.lr=0", "train.steps=1", "train.out_dir=same"])
        close(load_model("same")(IDS), load_model(job["trained"])(IDS))
    train.main(line)
    generate.main([*generating, "--max-new-tokens", "2"])
    folder = generating[1]
    before, after = (load_model(each).state_dict() for each in (job["trained"], folder))
    assert all(after[name].any() for name in after)
    assert all(after[name].equal(before[name]) for name in before) == (key == "attention_gate")

    def converted(source, *flags):
        convert.main(["--ckpt", source, "--layer-types", "pizza-bottom-3", *flags])
        return load_model(flags[-1]).state_dict()

    if not is_tuning:
        train.main([*line, "model.layer_types=null", "train.steps=1", "train.out_dir=standard"])
        folder = "standard"
    fit = partial(converted, folder, "--fit", "--tokens", "256", "--out", "fitted")
    if key != "attention_gate":
        with pytest.raises(SystemExit, match="cannot follow this model"):
            fit()
    new = fit() if key == "attention_gate" else converted(folder, "--out", "converted")
    carried = new.keys() - before.keys()
    assert bool(carried) == is_tuning and all(new[name].equal(after[name]) for name in carried)


def probe(job):
    from helpers import tiny_model

    import nanolook.model

    assert os.path.samefile(nanolook.model.__file__, "model.py")
    key = job["key"]
    for layout in LAYOUTS[key]:
        check_every_mode(key, layout)
    check_commands(key, job)
    if key == "fused_kv":
        for layer_types in ("0s_1_1_1", "0_2_2_3"):
            with pytest.raises(ValueError, match="no span or window"):
                tiny_model(fused_kv=True, sharing="index", layer_types=layer_types)


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    sys.stdout = sys.stderr = Path("log.txt").open("w", buffering=1)  # noqa: SIM115
    probe(json.loads(sys.argv[1]))
