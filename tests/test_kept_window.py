"""The window's kept K/V. No output depends on them, so they are checked against a naive version."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, tiny_model
from internals import Stepper, predictions

from nanolook import generate
from nanolook.cli import payoff
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.kvcache import Streaming
from nanolook.lookahead import Lookahead, Window
from nanolook.tree import Tree


@torch.no_grad()
def naive_token(model, token, position, seen, streaming):
    """One token's logits and K/V by layer. `seen` has each earlier position's K/V, in order."""
    config, size = model.config, model.config.head_size
    rates = config.rope_theta ** (-torch.arange(0, size, 2) / size)

    def rotate(x, at):
        turned = torch.complex(*x.view(-1, size).chunk(2, -1)) * (1j * at * rates).exp()
        return torch.cat([turned.real, turned.imag], -1)

    def norm(x, module):
        return F.rms_norm(x, x.shape, module.weight, module.eps)

    x, own = model.model.embed_tokens.weight[token], {}
    for role, block in zip(config.layout.roles, model.model.layers, strict=True):
        attention, h = block.self_attn, norm(x, block.input_layernorm)
        if role.produces:
            own[role.index] = rotate(attention.k_proj(h), position), attention.v_proj(h)
        scores, values = [], []
        for j, kv in enumerate(seen if role.nodiag else [*seen, own]):
            is_sink = streaming and j < streaming.sink and not role.window
            is_evicted = streaming and position - j > streaming.window and not is_sink
            if is_evicted or (role.window and position - j >= role.window):
                continue
            at = min(position, streaming.sink + streaming.window) if is_sink else position
            k, v = (each.view(-1, size).repeat_interleave(2, 0) for each in kv[role.source])
            scores.append((rotate(attention.q_proj(h), at) * k).sum(1) / size**0.5)
            values.append(v)
        mixed = torch.einsum("sh,shd->hd", torch.stack(scores).softmax(0), torch.stack(values))
        x = x + attention.o_proj(mixed.flatten())
        x = x + block.mlp(norm(x, block.post_attention_layernorm))
    return model.lm_head(norm(x, model.model.norm)), own


def naive_top_logits(model, steps, streaming):
    """For each step, the top level's logits, from a grid of K/V that moves with the window."""
    text, grid = [], []
    for step in steps:
        for token in step.ids[len(text) :]:
            text.append(naive_token(model, token, len(text), text, streaming)[1])
        levels, nodes = step.details.window, step.details.nodes
        grid = grid or [[]]
        grid[0][:1] = text[-1:]
        grid += [[] for _ in levels[len(grid) :]]
        found = []
        for level, kvs in enumerate(grid):
            for j in range(len(kvs), len(nodes[level])):
                seen = text[:-1] + grid[0][: j + bool(level)] + [each[j] for each in grid[1:level]]
                logits, own = naive_token(model, levels[level][j], len(seen), seen, streaming)
                kvs.append(own)
                found += [logits] * (level == len(levels) - 1)
        yield found
        grid = grid[1:]


@pytest.mark.parametrize(
    ("layout", "kernels", "streaming"),
    [
        ("standard", "auto", None),
        ("cla", "torch", Streaming(2, 5)),
        ("yoco", "pack,graphs", None),
        ("yoco", "auto", Streaming(1, 3)),
    ],
)
def test_the_top_level_sees_the_kv_that_each_lower_level_had_as_the_top(layout, kernels, streaming):
    model, reference = (tiny_model(vocab_size=6, **LAYOUTS[layout]) for _ in range(2))
    drafter = Lookahead(W=3, N=4, G=2)
    decoder = Decoder(tune(model, kernels), None, drafter, 2, streaming, Prefill(chunk=4))
    steps, logits = [], {}
    decoder.on_step = steps.append
    Stepper.of(decoder).watch_steps(lambda _, tree, own: logits.update({tree: own.clone()}))
    decoder.add([3, 4, 5, 3], Sampling(26))
    while len(steps) < 3:
        decoder.step()
    # This one joins a step whose other tree has kept nodes, and it needs a larger cache.
    decoder.add([2, 1, 0] * 3, Sampling(12))
    while decoder.busy:
        decoder.step()

    assert any(len(step.path) > 2 for step in steps)
    for index in range(2):
        own = [step for step in steps if step.index == index]
        assert [step.tree.kept for step in own[:2]] == [0, 5]
        for step, wanted in zip(own, naive_top_logits(reference, own, streaming), strict=True):
            rows = map(step.tree.wanted.index, step.details.nodes[-1])
            found = [logits[step.tree][row] for row in rows]
            torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("recompute", "later"), [(False, 6), (True, 15)])
def test_only_the_top_level_is_computed_again(recompute, later):
    model, rows = tiny_model(), []
    model.model.layers[0].register_forward_hook(lambda _, args, out: rows.append(args[0].shape[1]))
    drafter = Lookahead(W=5, N=4, G=0, recompute_window=recompute)
    tokens = Decoder(model, drafter=drafter).stream([1, 2, 3])
    for wanted in (3, 15, later, later):  # the prompt, and three steps
        next(tokens)
        assert rows[-1] == wanted


@pytest.mark.parametrize(
    ("N", "recompute", "root", "firsts"),
    [(3, False, 7, [7, 7]), (3, False, 5, [7]), (3, True, 5, [5, 7]), (2, False, 5, [5, 0])],
)
def test_a_kept_column_that_followed_a_wrong_guess_gives_no_ngram(N, recompute, root, firsts):
    window = Window(2, N, [7], recompute)
    for token in (7, root):
        tree = Tree(token)
        window.add_to(tree)
        ngrams = window.advance(predictions(dict.fromkeys(tree.wanted, 0)))
    assert [ngram[0] for ngram in ngrams] == firsts


def test_guesses_do_not_depend_on_the_batch():
    """The C kernels give the same bits in any batch, for the window as for the candidates."""
    for seed, layout in enumerate(["standard", "yoco", "cla"]):
        draw = random.Random(seed)
        model = tune(tiny_model(seed, **LAYOUTS[layout]))
        prompts = [draw.choices(range(12), k=draw.randint(1, 9)) for _ in range(5)]
        settings = [Sampling(draw.randint(2, 25), temperature=0.3) for _ in prompts]
        sizes = draw.randint(1, 4), draw.randint(3, 5), draw.randint(1, 3)
        windows = {1: {}, 3: {}}
        for batch, found in windows.items():
            decoder, steps = Decoder(model, None, Lookahead(*sizes), batch), []
            decoder.on_step = steps.append
            decoder.generate(prompts, settings)
            found.update({(step.index, step.number): step.details for step in steps})
        assert windows[1] == windows[3]


def test_the_number_of_kept_nodes_makes_no_new_shape():
    decoder, trees = Decoder(tune(tiny_model()), None, Lookahead(W=9, N=3, G=0)), []
    decoder.on_step = lambda step: trees.append(step.tree)
    decoder.generate([[1, 2, 3]], Sampling(40))
    shapes = {(len(tree.computed), bool(tree.kept)) for tree in trees}
    assert len({tree.kept for tree in trees}) > 2
    assert len(Stepper.of(decoder).recordings) == len(shapes)


def test_hidden_states_keep_their_nodes_numbers():
    model = tiny_model()
    checked = []

    class Watching(Lookahead):
        state_layers = ("final",)

        def observe(self, text, tree, predicted):
            chosen = model.logits(predicted.states["final"][predicted.path]).argmax(1).tolist()
            checked.append(len(chosen))
            assert chosen == text[-len(chosen) :]
            assert len(predicted.states["final"]) == len(tree)
            super().observe(text, tree, predicted)

    Decoder(model, None, Watching()).generate([[1, 2, 3]], Sampling(30))
    assert max(checked) > 1


@pytest.fixture
def statistics(trained, capsys):
    def call(flags):
        generate.main(f"--ckpt {trained} --max-new-tokens 24 --ignore-eos {flags}".split())
        return capsys.readouterr().err

    return call


def test_the_statistics_name_the_variant(statistics):
    kept = statistics("--trim 2")
    recomputed = statistics("--trim 2 --recompute-window")
    assert "kept window]" in kept and "--trim: no effect after the first step" in kept
    assert "recomputed window]" in recomputed and "--trim" not in recomputed


@pytest.mark.parametrize(("plain_s", "is_noted"), [(1e-9, True), (1e3, False)])
def test_sizes_that_do_not_pay_are_noted(statistics, monkeypatch, plain_s, is_noted):
    measure = payoff._plain_step_s
    monkeypatch.setattr(payoff, "_plain_step_s", lambda *args: measure(*args) and plain_s)
    flags = "--W 3 --num-samples 3 --temperature 1 --batch-size 2"
    assert ("do not pay on this machine" in statistics(flags)) == is_noted


def test_a_hook_sees_no_step_that_is_only_timed():
    model, calls = tiny_model(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    decoder = Decoder(model, None, Lookahead())
    done = decoder.generate([[1, 2, 3]], Sampling(24))
    payoff.note_if_slower(decoder, done, decoder.decode_s, decoder.setup_s)
    assert len(calls) == 1 + done[0].steps >= 1 + payoff.MIN_STEPS


def test_a_rare_size_is_padded_until_that_has_cost_a_recording():
    stepper = Stepper(tune(tiny_model()))
    stepper.runner.padding.budget = 4
    stepper.read([1, 2, 3])
    tree = Tree(4)
    tree.guess([5, 6])
    tree.may_pad_to = 5
    logits = [stepper.step(tree)[0] for _ in range(4)]
    assert list(map(len, logits)) == [5, 5, 3, 3]
    assert logits[0][:3].equal(logits[3])


def test_lookahead_pads_merged_candidates_to_whole_chains():
    drafter = Lookahead(W=2, N=4, G=5)
    text = [1, 2, 3, 4, 1, 2, 3, 5, 1]
    drafter.start(text)
    tree = drafter.propose(text, max_depth=99)
    assert (len(tree), tree.may_pad_to) == (6 + 4, 6 + 6)
