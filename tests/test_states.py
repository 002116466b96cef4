"""The hidden states and the accepted path that a drafter is given."""

import random

import pytest
import torch
from helpers import LAYOUTS, Oracle, tiny_model
from internals import Stepper

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.drafters.draft import Drafter, Tree
from nanolook.errors import UserError
from nanolook.kernels import copies

EVERY = (0, 1, 2, 3, "final")


def text(length, seed=0):
    return random.Random(seed).choices(range(12), k=length)


@torch.no_grad()
def by_hooks(model, ids):
    """Each layer's output [T, C]. Token by token, a layer of a span is called once for each."""
    seen = {layer: [] for layer in EVERY}

    def keep(layer):
        def hook(module, args, out):
            if layer == "final" or not args[1].kv_only:
                seen[layer].append(out[0][0])

        return hook

    modules = zip(EVERY, [*model.model.layers, model.model.norm], strict=True)
    hooks = [module.register_forward_hook(keep(layer)) for layer, module in modules]
    model(torch.tensor([ids]), sequential=True)
    for hook in hooks:
        hook.remove()
    return {layer: torch.cat(parts) for layer, parts in seen.items()}


class Collector(Oracle):
    """Keeps, without copying, the states of each text, and those of a node that needs no logits."""

    def __init__(self, state_layers, answers):
        self.state_layers = state_layers
        self.answers = answers
        self.texts = []
        self.scratches = []

    def observe_prompt(self, text, predicted):
        self.answer = next(each for each in self.answers if each[: len(text)] == text)
        self.parts = [predicted.states]
        self.texts.append((text, self.parts))

    def propose(self, text, max_depth):
        tree = Tree(text[-1], max_depth)
        self.scratch = tree.scratch(0, 7)
        tree.guess([0, 0])
        tree.guess(self.answer[len(text) :][:2])
        return tree

    def observe(self, text, tree, predicted):
        path = predicted.path
        assert [tree.tokens[node] for node in path] == text[-1 - len(path) : -1]
        assert all(len(states) == len(tree) for states in predicted.states.values())
        self.parts.append({layer: states[path] for layer, states in predicted.states.items()})
        if self.scratch:
            self.scratches.append((text[: -len(path)] + [7], self.scratch, predicted.states))

    def check(self, model):
        for ids, parts in self.texts:
            expected = by_hooks(model, ids[:-1])
            for layer in self.state_layers:
                found = torch.cat([part[layer] for part in parts])
                torch.testing.assert_close(found, expected[layer], atol=2e-4, rtol=1e-4)
        ids, node, states = self.scratches[0]
        expected = by_hooks(model, ids)
        for layer in self.state_layers:
            torch.testing.assert_close(states[layer][node], expected[layer][-1], atol=2e-4, rtol=0)


def decode_and_check(model, layout, state_layers):
    """Prompts of several lengths, in chunks, that join and leave a batch."""
    reference = tiny_model(**LAYOUTS[layout])
    prefill = Prefill(chunk=8, tolerance=0.0, groups=2)
    prompts = [text(length, length) for length in (3, 17, 9)]
    plain = Decoder(reference, batch_size=3, prefill=prefill).generate(prompts, Sampling(8))
    answers = [prompt + done.ids for prompt, done in zip(prompts, plain, strict=True)]
    drafter = Collector(state_layers, answers)
    decoder = Decoder(model, drafter=drafter, batch_size=2, prefill=prefill)
    found = decoder.generate(prompts, Sampling(8))
    assert [done.ids for done in found] == [done.ids for done in plain]
    assert all(done.steps == 3 for done in found)
    drafter.check(reference)
    return Stepper.of(decoder)


@pytest.mark.parametrize(
    "layout, state_layers",
    [("standard", (1,)), ("yoco", EVERY), ("lckv", EVERY), ("sliding", ("final", 0))],
)
def test_states_under_replay(layout, state_layers, capsys):
    model = tune(tiny_model(**LAYOUTS[layout]))
    stepper = decode_and_check(model, layout, state_layers)
    assert stepper.recordings and not stepper.obstacle and not capsys.readouterr().err


def test_states_under_graphs(monkeypatch, capsys):
    pytest.importorskip("triton")
    from fake_gpu import FakeGPU

    model = tiny_model(**LAYOUTS["lckv"])
    gpu = FakeGPU(monkeypatch)
    stepper = decode_and_check(tune(model, "graphs"), "lckv", (1, "final"))
    assert stepper.graphs and gpu.captures and not capsys.readouterr().err

    # A longer prompt needs more memory for its states, though it fits in the same cache.
    reference = tiny_model()
    prompts = [text(2), text(40)]
    answers = [each + Decoder(reference).generate([each], Sampling(5))[0].ids for each in prompts]
    drafter = Collector(EVERY, answers)
    Decoder(tune(tiny_model(), "graphs"), drafter=drafter).generate(prompts, Sampling(5))
    drafter.check(reference)


def test_a_kept_cache_keeps_the_states_of_the_text_that_is_not_read_again():
    model = tiny_model()
    first = text(6)
    chat = first + Decoder(model).generate([first], Sampling(5))[0].ids
    prompts = [first, chat + text(70), chat[:8] + text(2, seed=1)]
    answers = [each + Decoder(model).generate([each], Sampling(5))[0].ids for each in prompts]
    drafter = Collector((2, "final"), answers)
    decoder = Decoder(tune(tiny_model()), drafter=drafter)
    read = Stepper.of(decoder).watch_prompts()
    for prompt in prompts:
        decoder.generate([prompt], Sampling(5))
    assert read[1] == 71 and read[2] <= 2
    drafter.check(model)


@pytest.mark.parametrize("state_layers", [(4,), (-1,), ["last"], "final", 2])
def test_layers_that_the_model_lacks_are_refused(state_layers):
    drafter = Drafter()
    drafter.state_layers = state_layers
    with pytest.raises(UserError, match=r"state_layers is .*from 0 to 3 or 'final'"):
        Decoder(tiny_model(), drafter=drafter)


@torch.no_grad()
def test_the_kernel_that_copies_states():
    x = torch.randn(2, 3, 5)
    rows = torch.tensor([[4, 0, 2], [1, 3, 0]])
    found = torch.ones(2, 6, 5)
    copies.scatter_c(found, x, rows)
    assert found.equal(torch.ones(2, 6, 5).scatter(1, rows[..., None].expand_as(x), x))
    with pytest.raises(IndexError):
        copies.scatter_c(found, x, rows + 2)
