"""Weights and losses that an edit adds to a pretrained model, and training only some weights."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from forks import exit_code, two_ranks
from helpers import LAYOUTS, ROOT, logged, tiny_model, train_args
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nanolook import convert, generate, train
from nanolook.checkpoint import load_model
from nanolook.config import TrainConfig
from nanolook.conversion import pipeline
from nanolook.errors import UserError
from nanolook.model import MLP, Attention, Llama, Stack
from nanolook.new_weights import standard_names
from nanolook.training.data import MicroBatch
from nanolook.training.parallel import World
from nanolook.training.trainable import freeze_others

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [2, 7, 1, 8, 2, 8, 1]])
# As text, so that other processes can make the same edit.
HEAD = """
import torch
from torch import nn
from nanolook.model import Block, Llama, Stack

def stack_init(self, config, ops, old=Stack.__init__):
    old(self, config, ops)
    self.head = nn.Sequential(nn.Linear(config.hidden_size, 8), nn.Linear(8, config.hidden_size))
    nn.init.zeros_(self.head[1].weight)
    self.head.unused = nn.Parameter(torch.ones(3))
    self.head.register_buffer("signs", torch.randn(config.hidden_size).sign())

def block_forward(self, x, rows, source, old=Block.forward):
    rows.add_loss("size", self.role.index, x.square().mean())
    return old(self, x, rows, source)

def loss(self, hidden, targets, trace, old=Llama.loss):
    loss, extra = old(self, hidden, targets, trace)
    head = self.model.head
    extra["head"] = (head[1](head[0](hidden)) - head.signs).square().mean()
    return loss, extra | {"half": loss / 2, "tiny": 2e-6}

setattr(Stack, "__init__", stack_init)
setattr(Block, "forward", block_forward)
setattr(Llama, "loss", loss)
"""


@pytest.fixture
def with_head(monkeypatch, trained):
    exec(HEAD, {"setattr": monkeypatch.setattr})


@pytest.fixture
def args(corpus, trained, tmp_path):
    flat = "train.min_lr_ratio=1", "train.warmup_ratio=0", "train.lr=1e-2", "train.steps=2"
    return lambda name, *more: train_args(
        corpus, tmp_path / name, f"train.init_from={trained}", *flat, *more
    )


def after_init(monkeypatch, kind, edit):
    def init(self, *args, old=kind.__init__):
        old(self, *args)
        edit(self)

    monkeypatch.setattr(kind, "__init__", init)


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def test_a_seed_gives_the_normal_draws_that_follow_pytorchs_own():
    model = tiny_model(seed=5, attention_bias=True)
    modules = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Embedding)]
    wanted = copy.deepcopy(modules)
    torch.manual_seed(5)
    for module in wanted:
        module.reset_parameters()
    for module, found in zip(wanted, modules, strict=True):
        assert found.weight.equal(module.weight.data.normal_(std=0.15))
        assert getattr(found, "bias", None) is None or not found.bias.any()


def needing_numbers(mlp):
    mlp.rates = [rate.item() for rate in torch.linspace(0, 0.1, 3)]
    mlp.turn = nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))  # it is not contiguous


def assigning_data(mlp):
    mlp.gain = nn.Parameter(torch.empty(3))
    mlp.gain.data = torch.ones(3)


def deriving_a_buffer(mlp):
    mlp.register_buffer("alive", mlp.up_proj.weight.any(1), persistent=False)


@pytest.mark.parametrize("edit", [needing_numbers, assigning_data, deriving_a_buffer])
def test_an_init_that_needs_real_weights_trains_resumes_and_loads(
    edit, args, monkeypatch, tmp_path
):
    after_init(monkeypatch, MLP, edit)
    train.main(args("whole", "train.steps=2"))
    train.main(args("parts", "train.steps=1"))
    train.main(args("parts", "train.steps=2"))
    found, wanted = (load_model(tmp_path / name) for name in ("parts", "whole"))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), atol=0, rtol=0)
    assert not any(buffer.is_meta for buffer in found.buffers())


def test_a_value_that_an_edit_keeps_comes_from_the_real_weights(args, monkeypatch, trained):
    def forward(self, x, old=MLP.forward):
        if self.norms is None:
            self.norms = self.up_proj.weight.detach().norm(dim=0)
        return old(self, x * self.norms)

    mlps = []
    after_init(monkeypatch, MLP, lambda mlp: (mlps.append(mlp), setattr(mlp, "norms", None)))
    monkeypatch.setattr(MLP, "forward", forward)
    train.main(args("run"))
    kept = next(mlp.norms for mlp in mlps if mlp.up_proj.weight.grad is not None)
    assert kept.equal(weights_in(trained)["model.layers.0.mlp.up_proj.weight"].norm(dim=0))


def test_a_wrapped_layer_is_blamed_on_the_model(args, monkeypatch):
    after_init(monkeypatch, MLP, lambda mlp: setattr(mlp, "up_proj", nn.Sequential(mlp.up_proj)))
    with pytest.raises(UserError, match=r"up_proj.weight.*model.py has renamed"):
        train.main.__wrapped__(args("run"))


def test_what_a_module_initialises_is_kept(monkeypatch):
    class Small(nn.Linear):
        def reset_parameters(self):
            nn.init.normal_(self.weight, std=1e-3)

    def edit(mlp):
        nn.init.zeros_(mlp.down_proj.weight)
        mlp.up_proj.weight.data.normal_(std=1e-3)
        mlp.biased = nn.Linear(40, 40)
        mlp.biased.bias.data.fill_(4)
        mlp.small = Small(40, 40, bias=False)
        mlp.copied = copy.deepcopy(mlp.gate_proj)
        mlp.padded = nn.Embedding(40, 40, padding_idx=0)

    after_init(monkeypatch, MLP, edit)
    mlp = tiny_model().model.layers[1].mlp
    spreads = {name: module.weight.std().item() for name, module in mlp.named_children()}
    wanted = dict.fromkeys(spreads, 0.15) | {"down_proj": 0, "up_proj": 1e-3, "small": 1e-3}
    assert spreads == pytest.approx(wanted, rel=0.1) and (mlp.biased.bias == 4).all()


@pytest.mark.parametrize(
    "settings",
    [{"model_type": "qwen2"}, {"model_type": "qwen3"}, {"attention_bias": True, "mlp_bias": True}],
)
def test_the_standard_names_are_the_unedited_models(settings):
    model = tiny_model(**settings, **LAYOUTS["cla"])
    assert standard_names(model.config, model.config.layout) == model.state_dict().keys()


def test_a_head_learns_on_a_frozen_model_and_resumes(with_head, args, trained, tmp_path, capsys):
    train.main(args("run", "train.trainable=head", "train.steps=4", "train.eval_every=2"))
    printed = capsys.readouterr().err
    assert "(587 values): model.head.unused, model.head.signs, model.head.0.weight" in printed
    assert "training only 555 parameters" in printed and "  head 1.0000  half " in printed
    assert "  tiny 2.00e-06" in printed
    before, after = weights_in(trained), weights_in(tmp_path / "run")
    assert all(after[name].equal(before[name]) for name in before)
    losses = logged(tmp_path / "run", "head")
    assert losses[0] == 1 > losses[-1] > logged(tmp_path / "run", "val_head")[-1]
    for steps in (2, 4):
        train.main(args("resumed", "train.trainable=[head]", f"train.steps={steps}"))
    for other in ("resumed", "run/best"):
        torch.testing.assert_close(weights_in(tmp_path / other), after, atol=0, rtol=0)
    train.main(args("again", f"train.init_from={tmp_path / 'run'}", "train.steps=1"))
    assert logged(tmp_path / "again", "head")[0] < losses[-1]


@pytest.mark.slow
def test_any_division_of_the_work_gives_the_same_losses(with_head, args, tmp_path):
    script = tmp_path / "edited.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{HEAD}\n"
        "from nanolook import train; train.main(sys.argv[1:])"
    )
    some = "train.trainable=head,layers.[12].*_proj"
    train.main(args("single", some))
    parts = some, "train.accumulation=2", "train.activation_checkpointing=true"
    for kind in ("ddp", "fsdp"):
        with two_ranks(args(kind, *parts, f"train.parallel={kind}"), script) as ranks:
            assert [exit_code(rank, 120) for rank in ranks] == [0, 0]
        for key in ("loss", "head", "size", "val_head", "grad_norm"):
            wanted = logged(tmp_path / "single", key)
            assert logged(tmp_path / kind, key) == pytest.approx(wanted, rel=1e-3)
        halves = [loss / 2 for loss in logged(tmp_path / kind)]
        assert logged(tmp_path / kind, "half") == pytest.approx(halves)


def test_a_new_name_for_a_pretrained_weight_stays_tied(args, trained, tmp_path, monkeypatch):
    def edit(stack):
        stack.out = nn.Linear(32, 400, bias=False)
        stack.out.weight = stack.embed_tokens.weight

    after_init(monkeypatch, Stack, edit)
    train.main(args("run", "train.trainable=out", "train.lr=1e-4"))
    before, after = weights_in(trained)["model.embed_tokens.weight"], weights_in(tmp_path / "run")
    assert after["model.out.weight"].equal(after["model.embed_tokens.weight"])
    assert 0 < (after["model.out.weight"] - before).abs().max() < 1e-3


def test_what_is_refused(with_head, args, trained, tmp_path, refusal, monkeypatch):
    message = refusal(generate, "--ckpt", trained)
    assert "lacks model.head.0.bias" in message and "train.init_from" in message
    torn = shutil.copytree(trained, tmp_path / "torn")
    weights = weights_in(torn)
    del weights["model.layers.1.self_attn.v_proj.weight"]
    save_file(weights, torn / "model.safetensors")
    message = refusal(train, *args("run", f"train.init_from={torn}"))
    assert "lacks model.layers.1.self_attn.v_proj.weight; check" in message
    assert "lacks model.layers.4" in refusal(train, *args("run", "model.num_hidden_layers=5"))
    assert "'gate' matches no weight" in refusal(train, *args("run", "train.trainable=head,gate"))
    assert not (tmp_path / "run").exists()


def test_a_key_may_add_biases_to_a_pretrained_model(args, trained, tmp_path):
    train.main(args("run", "model.mlp_bias=true", "train.lr=0"))
    torch.testing.assert_close(load_model(tmp_path / "run")(IDS), load_model(trained)(IDS))


def test_patterns_match_whole_parts_of_a_name():
    def chosen(*patterns):
        model = tiny_model(num_hidden_layers=11, tie_word_embeddings=True)
        freeze_others(model, patterns)
        return [name for name, weight in model.named_parameters() if weight.requires_grad]

    assert chosen("layers.1.*.up_proj", "lm_head") == [
        "model.embed_tokens.weight",
        "model.layers.1.mlp.up_proj.weight",
    ]
    assert chosen("norm") == ["model.norm.weight"] and len(chosen("*norm*")) == 23
    assert chosen("attention") == chosen("*.self_attn.*") and len(chosen("all")) == 101


def step(model, *batches):
    return train.forward_backward(model, None, TrainConfig(), World(model.device), list(batches))


@pytest.mark.parametrize("fast", [(), ("chunked_loss",)])
def test_frozen_parts_cost_no_backward_pass(fast):
    model = tiny_model()
    model.ops.use(frozenset(fast))
    freeze_others(model, ["lm_head"])
    with FlopCounterMode(display=False) as forward:
        F.cross_entropy(model(IDS).mT, IDS)
    with FlopCounterMode(display=False) as both:
        assert step(model, MicroBatch(IDS, IDS)).grad_norm > 0
    one_matmul = 2 * IDS.numel() * model.lm_head.weight.numel()
    assert both.get_total_flops() == forward.get_total_flops() + one_matmul


@pytest.mark.parametrize("settings", [{}, {"pass_groups": 3}, {"use_sequential": True}])
def test_a_layers_loss_counts_once_however_often_the_layer_runs(with_head, settings):
    model = tiny_model(**LAYOUTS["lckv"], **settings)
    inputs = {}
    for block in model.model.layers:
        block.register_forward_pre_hook(
            lambda block, x: inputs.update(
                {(block, int(p)): x[0][:, i] for i, p in enumerate(x[1].positions[0])}
            )
        )
    found = model(IDS, targets=IDS)[1]["size"]
    wanted = 4 * torch.stack(list(inputs.values())).square().mean()
    weight = model.model.layers[1].mlp.up_proj.weight
    gradients = [torch.autograd.grad(each, weight, retain_graph=True) for each in (found, wanted)]
    torch.testing.assert_close([found, gradients[0]], [wanted, gradients[1]])


def test_extra_losses_are_weighted_and_checked(monkeypatch):
    model = tiny_model()
    given = iter(
        [{"a": 8.0}, {"a": 4.0, "b": torch.ones(1)}, {"lr": 1.0}, {"a": torch.ones(2)}, {}]
    )
    monkeypatch.setattr(Llama, "loss", lambda _, hidden, *__: (hidden.mean(), next(given)))
    batch = MicroBatch(IDS, IDS)
    stats = step(model, batch._replace(weight=0.5), batch._replace(weight=1.5))
    assert stats.extra == {"a": 5, "b": 0.75}
    model.requires_grad_(False)
    for message in ("another name", "take its mean", "no loss depends"):
        with pytest.raises(UserError, match=message):
            step(model, batch)


def scaled_between_layers(monkeypatch):
    monkeypatch.setattr(Stack, "layer", lambda *args, old=Stack.layer: 0.9 * old(*args))


def a_weight_in_each_reader(monkeypatch):
    def edit(attention):
        attention.gain = None if attention.role.produces else nn.Parameter(torch.ones(1))

    after_init(monkeypatch, Attention, edit)


def a_stack_that_reaches_into_blocks(monkeypatch):
    def layer(self, i, x, *args, old=Stack.layer):
        return old(self, i, x + self.layers[i].mlp(x), *args)

    monkeypatch.setattr(Stack, "layer", layer)


@pytest.mark.parametrize(
    "edit, cause",
    [
        (scaled_between_layers, "Stack does more"),
        (a_stack_that_reaches_into_blocks, "no attribute 'mlp'"),
        (a_weight_in_each_reader, "lacks model.layers.3.self_attn.gain; train"),
    ],
)
def test_a_fit_that_cannot_work_is_refused_first(
    trained, tmp_path, monkeypatch, refusal, edit, cause
):
    edit(monkeypatch)
    monkeypatch.delattr(pipeline, "_text_to_fit_on")  # the first slow stage
    flags = "--ckpt", trained, "--out", tmp_path / "new", "--producers", 2, "--fit"
    assert cause in refusal(convert, *flags)
