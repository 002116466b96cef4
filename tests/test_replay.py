"""A replayed step is the step that model.py would run now, or else model.py runs."""

import copy
import signal
import weakref
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
from helpers import LAYOUTS, Oracle, tiny_model
from internals import Stepper
from torch import nn

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.drafters.draft import Drafter, Tree
from nanolook.errors import notice_once
from nanolook.kernels.runtime import launch, replay
from nanolook.kvcache import Streaming
from nanolook.lookahead import Lookahead
from nanolook.model import MLP, Linear, Llama

FORWARD = MLP.forward
KEPT = []
SWITCHES = {}


@pytest.fixture(autouse=True)
def afresh():
    notice_once.cache_clear()
    KEPT.clear()


@torch.inference_mode()
def logits(decoder, between=lambda: None):
    """Of four steps of one shape. `between` runs after the second."""
    stepper = Stepper.of(decoder)
    stepper.read([1, 2, 3])
    found = []
    for token in range(4):
        if token == 2:
            between()
        found.append(stepper.step(Tree(token)))
        stepper.commit([0])
    return torch.cat(found)


def decoders():
    """One that replays, and one that walks model.py."""
    return [
        Decoder(tune(tiny_model(), kernels), None, Oracle([])) for kernels in ("auto", "pack,c")
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("streaming", [None, Streaming(2, 5)])
def test_a_step_is_one_call_with_the_same_result(layout, streaming, monkeypatch, capsys):
    run, results = launch.run, []
    monkeypatch.setattr(launch, "run", lambda *args: (results.append(None), run(*args)))
    steps = []
    for kernels in ("auto", "pack,c"):
        model = tune(tiny_model(**LAYOUTS[layout]), kernels)
        stepper = Stepper(model, streaming=streaming)
        for length in (20, 100):  # the second cache is a new one
            stepper.start(length, slots=2)
            with torch.inference_mode():
                for start in range(5):
                    trees = [Tree(start), Tree(2)]
                    trees[0].guess([start + 1, 4])
                    trees[1].scratch(0, start)
                    results.clear()
                    steps.append((stepper.step(*trees, trim=3), len(results)))
                    stepper.commit([0, 1, 2], [0])
    found, calls = zip(*steps, strict=True)
    assert torch.stack(found[:10]).equal(torch.stack(found[10:]))
    assert set(calls[1:10]) == {1} and min(calls[10:]) > 40
    assert not capsys.readouterr().err


def scaled(self, x):
    return 2 * FORWARD(self, x)


def counted(self, x):
    if x.shape[1] == 1:
        self.calls = getattr(self, "calls", 0) + 1
    return FORWARD(self, x) if getattr(self, "calls", 0) < 7 else x


def hoarding(self, x):
    KEPT.append(x)
    return FORWARD(self, x)


def show():
    print(end="")


def printing(self, x):
    show()
    return FORWARD(self, x)


def branching(self, x):
    return FORWARD(self, x) if x[0, 0, 0].item() > 0 else x


def in_place(self, x):
    out = FORWARD(self, x)
    out += x
    return out


@pytest.mark.parametrize(
    "forward, cause",
    [
        (scaled, "calls mul"),
        (counted, "changes a Python value"),
        (hoarding, "keeps a tensor"),
        (printing, "uses print"),
        (branching, "calls item"),
        (in_place, "calls add_"),
    ],
)
def test_what_a_replay_would_drop_still_runs(forward, cause, monkeypatch, capsys):
    monkeypatch.setattr(MLP, "forward", forward)
    decoder, walker = decoders()
    for _ in range(3):
        assert logits(decoder).equal(logits(walker))
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "call by call" in line


@pytest.mark.parametrize("edit", [torch.tanh, lambda x: x.mT.contiguous().mT, KEPT.append])
def test_an_edit_for_one_shape_sees_real_numbers(edit, monkeypatch):
    """Earlier shapes show nothing amiss, so this one's kernels are being deferred."""

    def forward(self, x):
        changed = edit(x) if x.shape[1] == 2 else None
        return FORWARD(self, x if changed is None else changed)

    monkeypatch.setattr(MLP, "forward", forward)
    results = []
    for decoder in decoders():
        logits(decoder)
        with torch.inference_mode():
            results.append([Stepper.of(decoder).step(Tree.chain([4, 5], 2)), *KEPT])
        KEPT.clear()
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("keeps", [False, True])
def test_logits_that_other_kernels_follow_or_that_an_edit_keeps(keeps, monkeypatch):
    def with_more(self, hidden):
        out = self.lm_head(hidden)
        self.lm_head(hidden + hidden + hidden)  # of the same size, so it could take their memory
        if keeps and hidden.shape[1] == 2:
            KEPT.append(out)
        return out

    monkeypatch.setattr(Llama, "logits", with_more)
    results = []
    for decoder in decoders():
        results.append([logits(decoder), Stepper.of(decoder).step(Tree.chain([4, 5], 2)), *KEPT])
        KEPT.clear()
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_view_with_gaps_in_one_shape(monkeypatch):
    def fused(self, x):
        gate, up = self.up_proj(x).chunk(2, -1)  # for one token, each half is contiguous
        return FORWARD(self, x) + self.narrow(self.ops.swiglu(gate, up))

    monkeypatch.setattr(MLP, "forward", fused)
    texts = []
    for kernels in ("auto", "pack,c"):
        model = tiny_model()
        for layer in model.model.layers:
            layer.mlp.narrow = Linear(24, 32, False, model.ops)
        done = Decoder(tune(model, kernels)).generate([[1], [1, 2, 3, 4, 5]], Sampling(9))
        texts.append([each.ids for each in done])
    assert texts[0] == texts[1]


@torch.inference_mode()
def test_a_copy_of_the_cache_is_not_taken_for_it():
    decoder = decoders()[0]
    wanted = logits(decoder)
    old = Stepper.of(decoder).cache
    Stepper.of(decoder).cache = copy.deepcopy(old)
    for stored in old.storage.values():
        stored.zero_()
    assert logits(decoder).equal(wanted) and not any(s.any() for s in old.storage.values())


def switched(self, x):
    return x if id(self) in SWITCHES else FORWARD(self, x)


class Switched:
    def __init__(self, mlp):
        self.mlp = mlp

    def __call__(self, x):
        return switched(self.mlp, x)


@pytest.mark.parametrize(
    "wrap", [partial(MethodType, switched), partial(partial, switched), Switched]
)
def test_an_ablation_sweep_through_a_global(wrap):
    results = []
    for decoder in decoders():
        mlps = [layer.mlp for layer in decoder.model.model.layers]
        for mlp in mlps:
            mlp.forward = wrap(mlp)
        for mlp in mlps:
            SWITCHES[id(mlp)] = True
            results.append(logits(decoder))
            SWITCHES.clear()
    assert torch.cat(results[:4]).equal(torch.cat(results[4:]))


def test_a_closure_whose_variable_has_no_value_yet():
    decoder, walker = decoders()
    swiglu = decoder.model.ops.swiglu
    decoder.model.ops.swiglu = lambda gate, up: found if gate is None else swiglu(gate, up)
    found = logits(decoder)
    assert found.equal(logits(walker))


def test_recordings_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "MAX_RECORDINGS", 2)
    decoder = Decoder(tune(tiny_model()), None, Lookahead())
    decoder.generate([[1, 2, 3]], Sampling(30))
    assert len(Stepper.of(decoder).recordings) == 2


def test_an_edit_made_of_kernels_is_replayed(monkeypatch, capsys):
    before = logits(decoders()[0])
    monkeypatch.setattr(MLP, "forward", lambda self, x: FORWARD(self, x) + x)
    found, wanted = map(logits, decoders())
    assert found.equal(wanted) and not found.equal(before) and not capsys.readouterr().err


def new_norm_weight(model):
    model.model.norm.weight = nn.Parameter(torch.arange(32.0))


AT_ONCE = {
    "a hook": lambda m: m.lm_head.register_forward_hook(lambda _, x, out: -out),
    "a module": lambda m: setattr(m.model.layers[0], "mlp", m.model.layers[1].mlp),
    "a weight": new_norm_weight,
    "an operation": lambda m: setattr(m.ops, "swiglu", torch.mul),
    "a packed weight, in place": lambda m: m.lm_head.weight.data.mul_(2),
    "a norm's weight, in place": lambda m: m.model.norm.weight.data.mul_(2),
}
BY_THE_NEXT_RUN = {
    "a number": lambda m: setattr(m.model.norm, "eps", 9.0),
    "a method": lambda m: setattr(m.model.layers[0].mlp, "forward", lambda x: x),
    "a weight's data": lambda m: setattr(m.model.norm.weight, "data", torch.arange(32.0)),
}


@pytest.mark.parametrize("name", [*AT_ONCE, *BY_THE_NEXT_RUN])
def test_a_change_after_recording(name):
    results = []
    for decoder in decoders():
        before = logits(decoder)
        if name in AT_ONCE:
            results.append(logits(decoder, lambda d=decoder: AT_ONCE[name](d.model)))
        else:
            BY_THE_NEXT_RUN[name](decoder.model)
            results.append(logits(decoder))
    assert results[0].equal(results[1]) and not results[0].equal(before)


def test_replays_return_once_a_hook_is_gone():
    decoder = decoders()[0]
    with decoder.model.lm_head.register_forward_hook(lambda *_: None):
        logits(decoder)
        assert not Stepper.of(decoder).recordings
    logits(decoder)
    assert Stepper.of(decoder).recordings


def test_a_drafter_is_not_charged_for_a_recording(monkeypatch):
    clock, charged = SimpleNamespace(now=0.0), []
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    model = tune(tiny_model())
    walk = Llama.evaluating

    def slow(self):
        clock.now += 1
        return walk(self)

    monkeypatch.setattr(Llama, "evaluating", slow)
    monkeypatch.setattr(Drafter, "timed", lambda _, seconds, emitted: charged.append(seconds))
    decoder = Decoder(model, None, Oracle([]))
    decoder.generate([[1]], Sampling(9))
    assert decoder.decode_s > 0 and charged and not any(charged)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_the_end_of_a_recording_unless_pressed_twice(presses, monkeypatch, capsys):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    replaying, walking = decoders()
    encode, reached = launch.encode, []

    def interrupted(*args):
        monkeypatch.undo()
        weakref.finalize(set(), signal.raise_signal, signal.SIGINT)  # here, an error is dropped
        if presses == 2:
            signal.raise_signal(signal.SIGINT)
        reached.append(True)
        return encode(*args)

    monkeypatch.setattr(launch, "encode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replaying.generate([[1, 2, 3]], Sampling(4))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert bool(reached) == (presses == 1)
    assert (
        logits(replaying).equal(logits(walking)) and "call by call" not in capsys.readouterr().err
    )
