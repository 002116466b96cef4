"""A change to a model that has already decoded gives what plain PyTorch gives."""

import array
import os
import weakref
from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType, ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_model
from internals import Stepper
from torch import nn
from torch.utils import swap_tensors

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.kernels import causal
from nanolook.model import MLP

PROMPT = [1, 2, 3, 4, 5]
SAMPLING = Sampling(7, logprobs=0)


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Switches:
    gain = 1.0  # of the class

    def __init__(self):
        self.args = Namespace(deep=Namespace(gain=1.0))
        self.table = {"gains": [1.0, 1.0]}
        self.layers = set()
        self.slotted = Slotted()
        self.array = np.ones(2)
        self.tensor = torch.ones(32)
        self.one_hot = torch.eye(32)[0]
        self.flags = ModuleType("flags")
        self.flags.gain_0 = 1.0
        self.far = Namespace(weakly=1.0)
        self.weak = weakref.ref(self.far)
        self.ordered = OrderedDict(a=1.0, b=2.0)
        self.packed = array.array("f", [1.0])


def roundabout(mlp, switches):
    """Code that computes names has all attributes watched, so only some cases run this."""
    gain = getattr(switches.flags, "later", 1) * getattr(switches.flags, f"gain_{0 * 1}")
    gain *= switches.weak().weakly * next(iter(switches.ordered.values())) * switches.packed[0]
    return gain * globals().get("A_GAIN", 1) * getattr(mlp.up_proj.weight, "scale", 1)


def edit(model, switches):
    """Each MLP reads all the switches. Returns a function that sets a closure's variable."""
    enclosed = 1.0

    def forward(self, x):
        gain = enclosed * switches.gain * switches.args.deep.gain * switches.table["gains"][1]
        gain *= switches.slotted.gain * float(switches.array[1]) * (1 + len(switches.layers))
        gain *= float(os.environ.get("A_GAIN", 1)) * (2 if hasattr(self, "marked") else 1)
        gain *= roundabout(self, switches) if switches.is_roundabout else 1
        return F.leaky_relu(MLP.forward(self, x)) * gain * (switches.tensor + switches.one_hot)

    def set_enclosed():
        nonlocal enclosed
        enclosed = 2.0

    for layer in model.model.layers:
        layer.mlp.forward = MethodType(forward, layer.mlp)
    return set_enclosed


def hook_after_clearing(model):
    model.lm_head._forward_hooks = OrderedDict()
    model.lm_head.register_forward_hook(lambda _, x, out: -out)


def shared_then_changed(model):
    model.share_memory()
    torch.full((32,), 7.0)  # this is likely to get the memory that was freed
    model.model.layers[0].input_layernorm.weight.data.mul_(2)


@torch.no_grad()
def set_memory(weight):
    weight.set_(torch.tensor(weight.tolist()) * 2)


def in_a_hot_loop(args):
    """Python then assigns by a shortcut, which must count as a change too."""
    for each in [*(Namespace(gain=1.0) for _ in range(99)), args]:
        vars(each)
        each.gain = 2.0


def halved(function, *args, **kwargs):
    return function(*args, **kwargs) / 2


def norm(model):
    return model.model.layers[0].input_layernorm


def mlp(model):
    return model.model.layers[0].mlp


# Each gets the model, its switches, and pytest's monkeypatch.
CHANGES = {
    "a Namespace": lambda m, s, p: setattr(s.args.deep, "gain", 2.0),
    "a hot loop": lambda m, s, p: in_a_hot_loop(s.args.deep),
    "a list in a dict": lambda m, s, p: s.table["gains"].__setitem__(1, 2.0),
    "a set": lambda m, s, p: s.layers.add(0),
    "a slot": lambda m, s, p: setattr(s.slotted, "gain", 2.0),
    "an array": lambda m, s, p: s.array.fill(2),
    "a closure": lambda m, s, p: s.set_enclosed(),
    "a class's attribute": lambda m, s, p: p.setattr(Switches, "gain", 2.0),
    "an attribute that hides the class's": lambda m, s, p: setattr(s, "gain", 2.0),
    "a new attribute": lambda m, s, p: setattr(mlp(m), "marked", True),
    "the environment": lambda m, s, p: p.setenv("A_GAIN", "2"),
    "a function of PyTorch's": lambda m, s, p: p.setattr(F, "leaky_relu", torch.tanh),
    "a tensor, in place": lambda m, s, p: s.tensor.mul_(2),
    "a tensor with the same sum": lambda m, s, p: s.one_hot.copy_(torch.eye(32)[1]),
    "a tensor": lambda m, s, p: setattr(s, "tensor", torch.zeros(32)),
    "a number": lambda m, s, p: setattr(norm(m), "eps", 9.0),
    "a method": lambda m, s, p: setattr(mlp(m), "forward", lambda x: x),
    "a module": lambda m, s, p: setattr(m.model.layers[0], "mlp", m.model.layers[1].mlp),
    "an operation": lambda m, s, p: setattr(m.ops, "swiglu", torch.mul),
    "the config": lambda m, s, p: setattr(m, "config", replace(m.config, rope_theta=2.0)),
    "a hook": lambda m, s, p: mlp(m).register_forward_hook(lambda _, x, out: -out),
    "a hook after clearing": lambda m, s, p: hook_after_clearing(m),
    "a weight": lambda m, s, p: setattr(norm(m), "weight", nn.Parameter(torch.arange(32.0))),
    "a weight's data": lambda m, s, p: setattr(norm(m).weight, "data", torch.arange(32.0)),
    "a weight, in place": lambda m, s, p: norm(m).weight.data.mul_(2),
    "a packed weight, in place": lambda m, s, p: mlp(m).up_proj.weight.data.mul_(2),
    "a packed weight's memory": lambda m, s, p: set_memory(mlp(m).up_proj.weight),
    "packed weights, swapped": lambda m, s, p: swap_tensors(
        mlp(m).up_proj.weight, mlp(m).gate_proj.weight
    ),
    "a reference's helper": lambda m, s, p: p.setattr(causal, "sdpa", partial(halved, causal.sdpa)),
    "a state dict": lambda m, s, p: m.load_state_dict(tiny_model(1, **SHAPE).state_dict()),
    "shared memory": lambda m, s, p: shared_then_changed(m),
}
ROUNDABOUT = {
    "a module's new attribute": lambda m, s, p: setattr(s.flags, "later", 2.0),
    "a module's computed attribute": lambda m, s, p: setattr(s.flags, "gain_0", 2.0),
    "a new global": lambda m, s, p: p.setitem(globals(), "A_GAIN", 2.0),
    "behind a weak reference": lambda m, s, p: setattr(s.far, "weakly", 2.0),
    "a dict's order": lambda m, s, p: s.ordered.move_to_end("a"),
    "Python's array": lambda m, s, p: s.packed.__setitem__(0, 2.0),
    "a packed weight's attribute": lambda m, s, p: setattr(mlp(m).up_proj.weight, "scale", 2.0),
}
CHANGES |= ROUNDABOUT
SHAPE = {"num_hidden_layers": 2}


def edited(kernels, change=None):
    model = tune(tiny_model(**SHAPE), kernels)
    switches = Switches()
    switches.is_roundabout = change in ROUNDABOUT.values()
    switches.set_enclosed = edit(model, switches)
    return model, switches


def logprobs(decoder, prompt=PROMPT):
    return torch.tensor(decoder.generate([prompt], SAMPLING)[0].logprobs)


def changing_in_mid_stream(kernels, change):
    model, switches = edited(kernels, change)
    found = []
    with pytest.MonkeyPatch.context() as patch:
        for token in Decoder(model).stream(PROMPT, SAMPLING):
            found.append(token.logprob)
            if len(found) == 4:
                change(model, switches, patch)
    return torch.tensor(found)


@pytest.fixture(scope="module")
def unchanged():
    return changing_in_mid_stream("torch", lambda *_: None)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_stream(name, unchanged, capsys):
    found, wanted = (changing_in_mid_stream(each, CHANGES[name]) for each in ("auto", "torch"))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert (wanted - unchanged).abs().max() > 1e-3
    assert "call by call" not in capsys.readouterr().err


@pytest.mark.parametrize("name", CHANGES)
def test_kept_kv_do_not_outlive_a_change(name, monkeypatch):
    for kernels in ("auto", "torch"):
        with monkeypatch.context() as patch:
            model, switches = edited(kernels, CHANGES[name])
            chat = Decoder(model)
            logprobs(chat)
            CHANGES[name](model, switches, patch)
            found = logprobs(chat, [*PROMPT, 6])
            wanted = logprobs(Decoder(tune(model, "torch")), [*PROMPT, 6])
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["a Namespace", "a weight's data", "the config", "a hook"])
def test_a_graph_follows_a_change_in_mid_stream(name, monkeypatch):
    pytest.importorskip("triton")
    from fake_gpu import FakeGPU

    wanted = changing_in_mid_stream("torch", CHANGES[name])
    gpu = FakeGPU(monkeypatch)
    found = changing_in_mid_stream("graphs", CHANGES[name])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert (len(gpu.captures) > 1) == (name != "a hook")


def test_kept_kv_do_not_outlive_a_change_to_what_a_hook_reads():
    model, flags = tune(tiny_model(**SHAPE)), Namespace(gain=1.0)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, x: x + flags.gain)
    chat = Decoder(model)
    for _ in range(2):
        logprobs(chat)
    flags.gain = 0.0
    found = logprobs(chat, [*PROMPT, 6])
    wanted = logprobs(Decoder(tiny_model(**SHAPE)), [*PROMPT, 6])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_large_weight_changed_through_data_drops_kept_kv():
    model = tiny_model(hidden_size=128, intermediate_size=256, **SHAPE)
    chat = Decoder(model)
    logprobs(chat)
    for order in ((slice(None), [1, 0]), ([1, 0],)):  # neither swap changes the sum of the whole
        weight = mlp(model).up_proj.weight.data
        weight[(*order[:-1], [0, 1])] = weight[order]
        torch.testing.assert_close(logprobs(chat), logprobs(Decoder(model)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_kv_and_recordings_are_kept_while_nothing_changes(kernels):
    model, _ = edited(kernels)
    chat = Decoder(model)
    logprobs(chat)
    stepper = Stepper.of(chat)
    fed = stepper.watch_prompts()
    model.unread = "by its code"  # a new attribute might have been asked for, so this is one change
    logprobs(chat)
    recordings = dict(stepper.recordings)
    model.unread = "still"
    logprobs(chat)
    logprobs(chat)
    assert fed == [len(PROMPT), 1, 1] and recordings
    assert all(stepper.recordings[shape] is each for shape, each in recordings.items())


def test_two_models_that_take_turns_leave_each_other_alone(capsys):
    """They share the cache of RoPE's angles."""
    models = [tune(tiny_model(rope_theta=theta, **SHAPE)) for theta in (71.0, 72.0)]
    decoders = [Decoder(model) for model in models]
    list(zip(*(each.stream(PROMPT, Sampling(12)) for each in decoders), strict=True))
    assert all(Stepper.of(each).recordings for each in decoders) and not capsys.readouterr().err


def test_an_attribute_whose_name_is_computed():
    results = []
    for kernels in ("auto", "torch"):
        model = tune(tiny_model(**SHAPE), kernels)
        args = Namespace(gain_0=1.0)

        def swiglu(gate, up, number=0, args=args):
            return gate * up * getattr(args, f"gain_{number}")

        model.ops.swiglu = swiglu
        decoder = Decoder(model)
        logprobs(decoder)
        args.gain_0 = 3.0
        results.append(logprobs(decoder))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_a_value_that_changes_before_every_step_ends_the_recording(capsys):
    model, switches = edited("auto")
    for _ in Decoder(model).stream(PROMPT, Sampling(12)):
        switches.args.deep.gain *= 0.99
    assert "is changed before every step" in capsys.readouterr().err
