"""train.teacher and train.trainable."""

import json
import shutil

import pytest
import torch
from forks import exit_code
from helpers import LAYOUTS, logged, tiny_model, train_args
from safetensors.torch import load_file
from test_train import SHARING, assert_same_weights, two_ranks
from torch.distributions import Categorical, kl_divergence

from nanolook import train
from nanolook.checkpoint import save_checkpoint
from nanolook.kernels import cross_entropy
from nanolook.text.tokenizer import load_tokenizer


@pytest.mark.parametrize("fast", [set(), {"chunked_loss"}], ids=["reference", "chunked"])
@pytest.mark.parametrize("layout", ["cla", "lckv"])
def test_the_loss_is_the_kl(monkeypatch, fast, layout):
    monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, "cpu", 2 * 3 * 12)
    teacher = tiny_model(1, hidden_size=16)
    model = tiny_model(tie_word_embeddings=True, **LAYOUTS[layout])
    model.ops.use(frozenset(fast))
    ids = torch.randint(12, (2, 10))
    # A teacher may rule a token out.
    teacher.lm_head.register_forward_hook(
        lambda _, __, x: x.index_fill(-1, torch.tensor(3), -torch.inf)
    )
    wanted = kl_divergence(
        Categorical(logits=teacher(ids).detach()), Categorical(logits=model(ids))
    ).mean()
    gradients = torch.autograd.grad(wanted, list(model.parameters()))
    widths = []
    for each in (model, teacher):
        each.lm_head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1]))
    loss, _ = model(ids, targets=teacher.teach(ids))
    loss.backward()
    torch.testing.assert_close(loss, wanted)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(gradients))
    assert max(widths) == (3 if fast else 10)
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize("layout", ["cla", "lckv"])
def test_the_residual_loss_is_the_scaled_error_after_each_layer(layout):
    teacher = tiny_model(1)
    model = tiny_model(**LAYOUTS[layout])
    ids = torch.randint(12, (2, 10))
    last = {}  # of a span's passes
    for block in [*model.model.layers, *teacher.model.layers]:
        block.register_forward_hook(lambda block, _, out: last.update({block: out[0]}))
    kl, extra = model(ids, targets=teacher.teach(ids, 3.0))
    loss = extra["residual_loss"]
    errors = []
    for ours, theirs in zip(model.model.layers, teacher.model.layers, strict=True):
        for got, wanted in zip(last[ours], last[theirs], strict=True):  # a sequence: [T, C]
            size = (wanted.square().mean(1, keepdim=True) + 1e-5).sqrt()
            variance = (wanted / size).var(0, correction=0) + 1e-5
            errors += [torch.log(1 + (e**2 / variance).mean()) for e in (got - wanted) / size]
    wanted = 3 * sum(errors) / len(errors)
    torch.testing.assert_close(loss, wanted)
    weights = list(model.model.layers.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(each, weights, retain_graph=True) for each in (loss, wanted))
    )
    assert model(ids, targets=teacher.teach(ids)) == (kl, {})
    assert teacher(ids, targets=teacher.teach(ids, 3.0))[1] == {"residual_loss": 0}
    assert model(ids, True, teacher.teach(ids, 3.0))[1]["residual_loss"].isfinite()


@pytest.fixture
def args(corpus, trained, tmp_path):
    def line(name, *more):
        start = [f"train.init_from={trained}", f"train.teacher={trained}", "train.eval_every=2"]
        return train_args(corpus, tmp_path / name, *start, "train.trainable=attention", *more)

    return line


def test_attention_alone_learns_and_has_moments(args, trained, tmp_path):
    train.main(args("run", *SHARING["cla"], "train.steps=30", "train.eval_rows=8", "train.lr=3e-3"))
    kls = logged(tmp_path / "run", "val_kl")
    assert 0 < kls[-1] < kls[0] / 2
    before, after = (load_file(each / "model.safetensors") for each in (trained, tmp_path / "run"))
    changed = {name for name in after if not torch.equal(before[name], after[name])}
    assert changed == {name for name in after if "self_attn" in name}
    stored = [
        name for file in tmp_path.glob("run/state-30/*.safetensors") for name in load_file(file)
    ]
    assert {name.removesuffix(".exp_avg") for name in stored if name.endswith("avg")} == changed


@pytest.mark.one_in(4)
@pytest.mark.parametrize("residual_weight", [0, 2])
@pytest.mark.parametrize("layout", ["cla", "lckv"])
def test_resuming_and_ranks_change_nothing(args, tmp_path, layout, residual_weight):
    flat = [*SHARING[layout], "train.min_lr_ratio=1", "train.warmup_ratio=0"]
    flat += [f"train.residual_weight={residual_weight}"]
    keys = ["loss", "grad_norm", "val_kl"] + (["aux_loss"] if residual_weight else [])
    train.main(args("single", *flat))
    for steps in (2, 4):
        train.main(args("resumed", *flat, f"train.steps={steps}"))
    assert_same_weights(tmp_path / "single", tmp_path / "resumed")
    train.main(args("recomputed", *flat, "train.activation_checkpointing=true"))
    for kind in ("ddp", "fsdp"):
        train.main(args(kind, *flat, "train.steps=2"))
        with two_ranks(
            args(kind, *flat, f"train.parallel={kind}", "train.accumulation=2")
        ) as ranks:
            assert [exit_code(rank, 120) for rank in ranks] == [0, 0]
    for name in ("recomputed", "ddp", "fsdp"):
        for key in keys:
            wanted = logged(tmp_path / "single", key)
            assert logged(tmp_path / name, key) == pytest.approx(wanted, rel=1e-2, abs=1e-6)


def test_a_new_model_takes_its_teachers_tokenizer(corpus, trained, tmp_path):
    (tmp_path / "other.txt").write_text(corpus.read_text().upper())
    line = train_args(tmp_path / "other.txt", tmp_path / "run", f"train.teacher={trained}")
    train.main([*line, "model.hidden_size=16", "train.dtype=bfloat16"])
    assert load_tokenizer(tmp_path / "run").fingerprint == load_tokenizer(trained).fingerprint


def test_a_model_that_equals_its_teacher_has_not_diverged(args, tmp_path):
    train.main(args("run", "train.lr=0"))
    assert logged(tmp_path / "run") == [0] * 4


def test_what_a_teacher_may_not_be(args, corpus, trained, tmp_path, refusal):
    def teacher(name, **settings):
        model = tiny_model(**{"vocab_size": 400} | settings)
        save_checkpoint(tmp_path / name, model.config, model.state_dict(), load_tokenizer(trained))
        return f"train.teacher={tmp_path / name}"

    assert "vocab_size is 512" in refusal(train, *args("run", teacher("wide", vocab_size=512)))
    short = teacher("short", max_position_embeddings=8)
    assert "teacher's context" in refusal(train, *args("run", short))
    narrow = teacher("narrow", hidden_size=16), "train.residual_weight=1"
    assert "train.residual_weight=0" in refusal(train, *args("run", *narrow))
    foreign = teacher("foreign")
    (tmp_path / "foreign/added_tokens.json").write_text(json.dumps({"<tool>": 399}))
    assert "another tokenizer" in refusal(train, *args("run", foreign))
    assert not (tmp_path / "run").exists()

    train.main(args("run", *SHARING["cla"]))
    moved = f"train.teacher={shutil.copytree(trained, tmp_path / 'moved')}"
    train.main(args("run", *SHARING["cla"], moved))
    for change, named in {
        teacher("other"): "teacher has changed",
        "train.teacher=null": "train.teacher",
        f"train.teacher={tmp_path / 'run/best'}": "replace its teacher",
        "train.trainable=all": "train.trainable=attention",
    }.items():
        assert named in refusal(train, *args("run", *SHARING["cla"], change))
