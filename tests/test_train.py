"""Training that survives kills and full disks, and gives one result however it is spread out."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from glob import glob

import pytest
import torch
from forks import exit_code, start, two_ranks
from helpers import LAYOUTS, ROOT, TINY_RUN, logged, run, tiny_model, train_args
from safetensors.torch import load_file
from torch.nn.utils import get_total_norm
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanolook import train
from nanolook.checkpoint import load_model
from nanolook.config import TrainConfig
from nanolook.storage.locks import locked
from nanolook.storage.scratch import PREFIX
from nanolook.training.data import MicroBatch
from nanolook.training.divergence import trial_step
from nanolook.training.optimize import learning_rate, make_optimizers
from nanolook.training.parallel import World, prepare
from nanolook.training.run_state import saved_states

SHARING = {
    "standard": [],
    "cla": ["model.layer_types=lasagna-bottom-2"],
    "lckv": ["model.sharing=lckv", "model.layer_types=0_1_2_0", "model.train_kv=true"],
}


def assert_same_weights(a, b):
    torch.testing.assert_close(
        *(load_file(f / "model.safetensors") for f in (a, b)), atol=0, rtol=0
    )


def saved_step(out_dir):
    return max([0, *(int(path.name[6:]) for path in saved_states(out_dir))])


def wait_for(condition, process):
    while not condition():
        assert process.is_alive()
        time.sleep(0.001)


def test_the_loss_falls_and_the_best_is_kept(trained):
    losses = logged(trained)
    assert len(losses) == 30 and losses[-1] < losses[0] - 0.5
    assert_same_weights(trained, trained / "best")
    assert len({path.stat().st_mode for path in (trained / "best").iterdir()}) == 1


def test_best_is_the_lowest_loss_and_not_the_last(corpus, trained, tmp_path, monkeypatch):
    losses, weights = iter([3.0, 1.0, 2.0, 1.5]), []

    def validate(model, *_):
        weights.append(model.model.norm.weight.detach().clone())
        return {"val_loss": next(losses)}

    monkeypatch.setattr("nanolook.training.optimize.validate", validate)
    args = train_args(corpus, tmp_path, "train.eval_every=1", f"data.tokenizer={trained}")
    for steps in (3, 4):  # a resumed run remembers it too
        train.main([*args, f"train.steps={steps}"])
        best = load_model(tmp_path / "best").model.norm.weight
        assert [torch.equal(best, each) for each in weights] == [i == 1 for i in range(steps)]


def test_signals_and_kills_change_no_bit(corpus, tmp_path):
    settings = [*SHARING["lckv"], "train.steps=24", "train.save_every=2", "train.eval_every=8"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    rng = random.Random(0)
    run("train.py", *train_args(corpus, whole, *settings))
    line = ROOT / "train.py", *train_args(corpus, broken, *settings)
    for ending in ("in a save", "at random", signal.SIGTERM, "at random", signal.SIGINT):
        before, process = saved_step(broken), start(*line)
        wait_for(lambda before=before: saved_step(broken) > before, process)
        if ending == "in a save":
            wait_for(lambda: glob(f"{broken}/.*/run/save"), process)
        time.sleep(rng.random() / 10 * (ending == "at random"))
        os.kill(process.pid, signal.SIGKILL if isinstance(ending, str) else ending)
        assert exit_code(process) == (-signal.SIGKILL if isinstance(ending, str) else 128 + ending)
        if not isinstance(ending, str):
            assert saved_step(broken) == len(logged(broken))
        load_model(broken)
    assert exit_code(start(*line)) == 0
    assert_same_weights(whole, broken)
    assert_same_weights(whole / "best", broken / "best")
    assert logged(whole) == logged(broken)
    assert not list(broken.glob(f"{PREFIX}*"))


@pytest.fixture
def resumable(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_a_full_disk_leaves_the_last_checkpoint_whole(corpus, trained, resumable):
    def limit():  # writes fail past this size, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    args = train_args(corpus, resumable, "train.steps=32")
    done = run("train.py", *args, check=False, preexec_fn=limit)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: cannot save")
    assert_same_weights(trained, resumable)
    assert not list(resumable.rglob(f"{PREFIX}*"))
    train.main(args)
    assert saved_step(resumable) == 32


def test_a_disk_that_fills_while_the_state_is_written(corpus, resumable, refusal, monkeypatch):
    def full(*_, **__):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr("safetensors.torch.save", full)
    assert "last save is whole" in refusal(train, *train_args(corpus, resumable, "train.steps=32"))
    assert [path.name for path in resumable.glob("state*")] == ["state-30"]


def test_what_would_spoil_a_run_is_refused(corpus, trained, resumable, refusal):
    args = train_args(corpus, resumable, "train.steps=40")
    assert "model.hidden_size=32, not 64" in refusal(train, *args, "model.hidden_size=64")
    with locked(resumable):
        assert "another process" in refusal(train, *args)
    assert "not finite" in refusal(train, *args, "train.lr=1e30")
    assert_same_weights(trained, resumable)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("layout", SHARING)
def test_ranks_accumulation_and_recomputing_give_the_same_losses(corpus, tmp_path, refusal, layout):
    def args(name, *more):
        return train_args(corpus, tmp_path / name, *SHARING[layout], "train.eval_every=2", *more)

    train.main(args("single"))
    train.main(args("parts", "train.accumulation=2", "train.kernels=torch"))
    train.main(args("recomputed", "train.activation_checkpointing=true"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    for kind in ("ddp", "fsdp"):
        line = args(kind, f"train.parallel={kind}", "train.accumulation=2")
        if layout == "standard":  # torchrun is slow to start, and knows nothing of layouts
            subprocess.run([*torchrun, ROOT / "train.py", *line], check=True)
        else:
            with two_ranks(line) as ranks:
                assert [exit_code(rank, 120) for rank in ranks] == [0, 0]
    shutil.copytree(tmp_path / "fsdp", tmp_path / "torn")
    min(tmp_path.glob("torn/state-4/shard-00001-*")).unlink()  # one rank's half of some tensors
    assert "state-4 lacks some of" in refusal(train, *args("torn", "train.steps=6"))
    for name in ("single", "fsdp"):  # one process takes up the state that two wrote
        train.main(args(name, "train.steps=6"))
    for name, steps in {"parts": 4, "recomputed": 4, "ddp": 4, "fsdp": 6}.items():
        for key, count in {"loss": steps, "grad_norm": steps, "val_loss": steps // 2}.items():
            wanted = logged(tmp_path / "single", key)[:count]
            assert logged(tmp_path / name, key) == pytest.approx(wanted, abs=1e-4)


def test_fine_tuning_into_a_new_layout(corpus, trained, tmp_path):
    more = [
        f"train.init_from={trained}",
        "model.layer_types=sandwich-top-3",
        "train.tensorboard=true",
    ]
    train.main(train_args(corpus, tmp_path, *more))
    assert str(load_model(tmp_path).config.layout) == "0_2_2_3"
    assert logged(tmp_path)[0] < logged(trained)[0] - 0.5
    assert logged(tmp_path, "val_loss_sequential") == pytest.approx(
        logged(tmp_path, "val_loss"), abs=0.01
    )
    assert list((tmp_path / "tensorboard").iterdir())


@pytest.mark.parametrize("config", ["50m_lckv", "50m_cla"])
def test_the_wikitext_recipe_scaled_down(corpus, trained, tmp_path, config):
    small = [each for each in TINY_RUN if "steps" not in each and "layers" not in each]
    data = [f"data.train={corpus}", f"data.validation={corpus}", f"data.tokenizer={trained}"]
    train.main([config, *small, *data, "train.epochs=0.02", f"train.out_dir={tmp_path}"])
    rates = logged(tmp_path, "lr")
    assert max(rates) == 3e-4 and rates[-1] < 1e-4


def test_autocast_gives_every_weight_of_a_span_its_gradient():
    model, ids, gradients = tiny_model(**LAYOUTS["lckv"]), torch.arange(12)[None], []
    for half in (False, True):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = model(ids[:, :-1], targets=ids[:, 1:])[0]
        loss.backward()
        gradients.append(torch.stack([weight.grad.norm() for weight in model.parameters()]))
    torch.testing.assert_close(*gradients, atol=0, rtol=0.1)


def test_each_step_is_taken_at_its_rate_on_clipped_gradients(corpus, trained, tmp_path):
    rates, norms = [], []

    def watch(optimizer, *_):
        groups = optimizer.param_groups
        rates.append({group["lr"] for group in groups})
        norms.append(float(get_total_norm([p.grad for group in groups for p in group["params"]])))

    with register_optimizer_step_pre_hook(watch):
        train.main(train_args(corpus, tmp_path, f"train.init_from={trained}", "train.grad_clip=.1"))
    assert rates == [{rate} for rate in logged(tmp_path, "lr")] and rates[0] != rates[-1]
    assert norms == pytest.approx([0.1] * 4, rel=1e-3) and min(logged(tmp_path, "grad_norm")) > 0.2


def test_a_trial_step_leaves_no_trace():
    model, ids = tiny_model(), torch.arange(12)[None]
    model.lm_head = torch.nn.Sequential(torch.nn.Dropout(), model.lm_head)
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, _: module.calls.add_(1).grad)
    rng_state = torch.get_rng_state()
    compute = partial(train.forward_backward, model, None, TrainConfig(), World(model.device))
    assert trial_step(model, compute, MicroBatch(ids, ids)).grad_norm > 0
    assert model.calls == 0 and torch.get_rng_state().equal(rng_state)


def test_the_kv_loss_is_trained_on():
    model, ids = tiny_model(train_kv=True, forward_passes=1, **LAYOUTS["lckv"]), torch.arange(12)
    inputs, targets = ids[None, :-1], ids[None, 1:]
    batches = [MicroBatch(inputs, targets)]
    train.forward_backward(model, None, TrainConfig(grad_clip=0), World(model.device), batches)
    loss, extra = model(inputs, targets=targets)
    wanted = torch.autograd.grad(loss + extra["kv_loss"], list(model.parameters()))
    torch.testing.assert_close([weight.grad for weight in model.parameters()], wanted)


def test_an_edit_to_forward_backward_reaches_the_trial_step(corpus, trained, tmp_path, monkeypatch):
    original = train.forward_backward
    sizes = []

    def edited(*args):
        sizes.append(len(args[-1]))
        return original(*args)

    monkeypatch.setattr(train, "forward_backward", edited)
    more = [f"data.tokenizer={trained}", "train.steps=2", "train.accumulation=2"]
    train.main(train_args(corpus, tmp_path, *more))
    assert sizes == [2, 2, 1]  # two steps, and the trial on one micro-batch before the save


def test_a_log_line_has_the_mean_loss_since_the_last(corpus, trained, tmp_path):
    for every in (1, 3):
        more = f"data.tokenizer={trained}", "train.steps=4", f"train.log_every={every}"
        train.main(train_args(corpus, tmp_path / str(every), *more))
    first, second, third, last = logged(tmp_path / "1")
    assert logged(tmp_path / "3") == [first, (second + third) / 2, last]


def test_a_mistake_in_the_config_does_not_wait_for_torch():
    done = run("train.py", "tiny", "train.rl=1", env={"PYTHONPROFILEIMPORTTIME": "1"}, check=False)
    assert "unknown key train.rl" in done.stderr and "torch" not in done.stderr


def test_the_token_by_token_loss_picks_the_best(corpus, trained, tmp_path, monkeypatch):
    losses = iter([(3.0, 1.0), (2.0, 1.5)])
    monkeypatch.setattr(
        "nanolook.training.optimize.validate",
        lambda *_: dict(zip(("val_loss", "val_loss_sequential"), next(losses), strict=True)),
    )
    args = train_args(corpus, tmp_path, *SHARING["lckv"], f"data.tokenizer={trained}")
    train.main([*args, "train.steps=1"])
    first = shutil.copytree(tmp_path / "best", tmp_path / "first")
    train.main([*args, "train.steps=2"])
    assert_same_weights(first, tmp_path / "best")


def test_activation_checkpointing_runs_each_layer_again():
    ids, calls = torch.arange(12)[None], []
    for again in (False, True):
        model = tiny_model()
        prepare(model, TrainConfig(activation_checkpointing=again), World(model.device))
        model.model.layers[1].mlp.register_forward_pre_hook(lambda *_, a=again: calls.append(a))
        model(ids, targets=ids)[0].backward()
    assert calls == [False, True, True]


def test_a_signal_to_one_process_stops_them_all(corpus, trained, tmp_path):
    args = train_args(corpus, tmp_path, f"data.tokenizer={trained}", "train.steps=1000")
    with two_ranks(args) as ranks:
        metrics = tmp_path / "metrics.jsonl"
        wait_for(lambda: metrics.exists() and metrics.stat().st_size, ranks[0])
        ranks[1].terminate()
        assert [exit_code(rank, 60) for rank in ranks] == [128 + signal.SIGTERM] * 2
    assert 0 < saved_step(tmp_path) == len(logged(tmp_path)) < 1000


def test_the_schedule_and_the_decay_groups():
    settings = TrainConfig(lr=1.0, warmup_ratio=0.1, min_lr_ratio=0.2)
    rates = [learning_rate(step, 100, settings) for step in (1, 10, 56, 100)]
    assert rates == pytest.approx([0.1, 1.0, 0.6, 0.2], abs=1e-3)
    (adamw,) = make_optimizers(tiny_model(), settings)
    found = {(g["weight_decay"], p.dim()) for g in adamw.param_groups for p in g["params"]}
    assert found == {(0.1, 2), (0, 1)}


def test_the_rate_stays_until_its_decay():
    settings = TrainConfig(lr=1.0, warmup_ratio=0.1, decay_ratio=0.4, min_lr_ratio=0)
    rates = [learning_rate(step, 100, settings) for step in (5, 11, 65, 83, 100)]
    assert rates == pytest.approx([0.5, 1, 1, 0.5, 0], abs=2e-3)
    assert learning_rate(100, 100, TrainConfig(lr=1.0, decay_ratio=0)) == 1
