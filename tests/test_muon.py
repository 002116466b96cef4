"""Muon: its steps against PyTorch's and the SVD, and runs that resume, freeze and spread out."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from forks import exit_code, two_ranks
from helpers import ROOT, logged, tiny_model, train_args
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanolook import train
from nanolook.config import TrainConfig
from nanolook.training import muon
from nanolook.training.optimize import make_optimizers

SHAPES = [(8, 20), (20, 8), (8, 20), (8, 20), (9, 9), (1, 7)]
MUON = "train.optimizer=muon", "train.lr=1e-2", "train.min_lr_ratio=1"  # whatever the steps


def weights_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_steps_are_those_of_pytorch(dtype, monkeypatch):
    monkeypatch.setattr(muon, "STACKED_VALUES", 2 * 8 * 20)
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in SHAPES]
    ours, theirs = ([each.clone() for each in start] for _ in range(2))
    settings = {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.3}
    optimizers = [
        muon.Muon(ours, **settings, dtype=dtype),
        torch.optim.Muon(theirs, **settings, adjust_lr_fn="match_rms_adamw"),
    ]
    for step in range(4):
        for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = None if i == step else torch.randn_like(a) * 10.0**-i
        for optimizer in optimizers:
            optimizer.step()
    for first, a, b in zip(start, ours, theirs, strict=True):
        assert (a - b).norm() < 0.03 * (first - b).norm()


def test_an_update_keeps_the_singular_vectors_and_evens_out_the_values():
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(30, 10), full_matrices=False)
    matrix = u * torch.logspace(0, -2, 10) @ v
    found, zero = muon.orthogonalized(torch.stack([matrix, 0 * matrix]))
    values = u.T @ found @ v.T
    assert (values.diag() - 1).abs().max() < 0.35 and not zero.any()
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_muon_takes_the_matrices_and_adamw_the_rest(tied):
    model = tiny_model(tie_word_embeddings=tied, attention_bias=True)
    model.cube = torch.nn.Parameter(torch.ones(2, 2, 2))
    names = {weight: name for name, weight in model.named_parameters()}
    adamw, ours = (
        [names[weight] for group in optimizer.param_groups for weight in group["params"]]
        for optimizer in make_optimizers(model, TrainConfig(optimizer="muon"))
    )
    assert ours == [name for name in names.values() if name.endswith("_proj.weight")]
    assert sorted(adamw + ours) == sorted(names.values())


def test_the_embedding_has_a_rate_of_its_own(corpus, trained, tmp_path):
    rates = {}

    def watch(optimizer, *_):
        rates.update({w.shape: g["lr"] for g in optimizer.param_groups for w in g["params"]})

    more = f"data.tokenizer={trained}", "train.embedding_lr_scale=4", "train.steps=1"
    with register_optimizer_step_pre_hook(watch):
        train.main(train_args(corpus, tmp_path, *MUON, *more))
    assert rates.pop((400, 32)) == 4e-2 and set(rates.values()) == {1e-2}


@pytest.mark.parametrize("trainable", ["all", "attention", "*norm"])
def test_a_run_resumes_bit_for_bit(corpus, trained, tmp_path, trainable):
    more = *MUON, f"train.init_from={trained}", f"train.trainable={trainable}"
    for name, steps in (("whole", 4), ("broken", 2), ("broken", 4)):
        train.main(train_args(corpus, tmp_path / name, *more, f"train.steps={steps}"))
    whole, first = weights_of(tmp_path / "whole"), weights_of(trained)
    torch.testing.assert_close(weights_of(tmp_path / "broken"), whole, atol=0, rtol=0)
    part = {"all": "", "attention": "self_attn", "*norm": "norm"}[trainable]
    assert all(torch.equal(first[name], whole[name]) != (part in name) for name in whole)


@pytest.mark.slow
def test_the_losses_do_not_depend_on_the_processes(corpus, trained, tmp_path):
    def args(name, *more):
        model = "model.layer_types=sandwich-top-3", "model.intermediate_size=47"  # unequal shards
        more += (*MUON, *model, f"data.tokenizer={trained}")
        return train_args(corpus, tmp_path / name, *more)

    train.main(args("single", "train.steps=6"))
    train.main(args("fsdp", "train.steps=2"))
    for kind in ("ddp", "fsdp"):  # the second takes up the state that one process wrote
        with two_ranks(args(kind, f"train.parallel={kind}")) as ranks:
            assert [exit_code(rank, 120) for rank in ranks] == [0, 0]
        train.main(args(kind, "train.steps=6"))
        assert logged(tmp_path / kind) == pytest.approx(logged(tmp_path / "single"), abs=1e-4)


def test_a_stored_run_stays_adamw(tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1", tmp_path / "copy"))
    line = refusal(train, "config.yaml", "train.steps=7", "train.optimizer=muon")
    assert "train.optimizer=adamw, not muon" in line
    other = "train.optimizer=muon", "train.lr=1", "train.beta1=0", "train.embedding_lr_scale=9"
    train.main(["config.yaml", *other, *line.partition("go on with:")[2].split(), "train.steps=7"])
    wanted = json.loads(Path("expected.json").read_text())["losses_to_step_7"]
    assert logged(Path("run")) == pytest.approx(wanted, abs=1e-4)
    assert "use adamw or muon" in refusal(train, "config.yaml", "train.optimizer=sgd")
