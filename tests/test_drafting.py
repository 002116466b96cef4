"""The adaptive drafter on a simulated clock, a user's own drafter, and the approximate mode."""

import random

import pytest
import torch
from helpers import LAYOUTS, ROOT, Oracle, tiny_model

from nanolook.decoding.approximate import warm_start
from nanolook.decoding.decode import Decoder, Prefill, walk
from nanolook.decoding.generation import Sampling
from nanolook.drafters.adaptive import WIDTH, Adaptive
from nanolook.drafters.draft import Prediction, Tree
from nanolook.examples.copy_drafter import CopyDrafter


def simulate(drafter, answer, cost):
    """Decodes a known text with no model. Returns the time that it took, and each tree's size."""
    text, seconds, sizes = answer[:20], 0.0, []
    drafter.start(text)
    while len(text) < len(answer) - 50:
        (tree,) = drafter.propose_batch([drafter], [text], [40])
        after = [answer[len(text) + depth] for depth in tree.depths]
        tokens = walk(tree, after.__getitem__)[1]
        text += tokens
        drafter.observe(text, tree, {row: Prediction([after[row]], [1.0]) for row in tree.wanted})
        drafter.timed(cost(tree), len(tokens))
        seconds += cost(tree)
        sizes.append(len(tree))
    return seconds / (len(text) - 20), sizes


def phrases(length):
    draw = random.Random(0)
    stock = [draw.choices(range(300), k=4) for _ in range(12)]
    return [token for _ in range(length // 4) for token in draw.choice(stock)]


def test_the_tree_follows_what_rows_cost():
    free = simulate(Adaptive(), phrases(1500), lambda tree: 1 + len(tree) / 1000)
    dear = simulate(Adaptive(), phrases(1500), lambda tree: 0.8 + len(tree) / 5)
    assert free[0] < 0.3 and dear[0] < 0.7
    assert sum(free[1][-50:]) > 5 * sum(dear[1][-50:])


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_clock_leaves_it_near_the_best_fixed_size(seed):
    draw, text = random.Random(seed), phrases(1200)
    text = [token if draw.random() < 0.7 else draw.randrange(300) for token in text]

    def cost(tree):
        return (0.93 + 0.07 * len(tree)) * draw.lognormvariate(0, 0.15)

    best = min(simulate(Adaptive(rows), text, cost)[0] for rows in (2, 4, 8))
    assert simulate(Adaptive(), text, cost)[0] < 1.1 * best < 0.95


def test_it_rests_where_drafting_loses():
    noise = random.Random(0).choices(range(50), k=2000)
    assert simulate(Adaptive(), noise, lambda tree: 0.5 + len(tree) / 2)[0] < 1.03
    cyclic = Adaptive()
    cyclic.cyclic = True
    assert simulate(cyclic, phrases(2000), lambda tree: tree.passes)[0] < 1.03


def test_its_tables_and_its_trees_are_bounded():
    drafter = Adaptive(rows=8)
    drafter.predictions.limit = 500
    sizes = simulate(drafter, random.Random(0).choices(range(9999), k=19000), lambda tree: 1)[1]
    assert max(sizes) == 8 and not drafter.expected
    for name in ("model", "text"):
        assert len(drafter.tables[name].entries) == drafter.tables[name].limit
    assert max(len(shares) for _, shares in drafter.predictions.entries.values()) <= WIDTH
    assert all(len(table.entries) <= table.limit for table in drafter.tables.values())


def test_large_trees_learn_from_the_prompts_own_logits():
    model, prompt = tiny_model(), [1, 6, 4, 7, 2, 5]
    expected = model(torch.tensor([prompt]))[0].argmax(1).tolist()
    small, large = Adaptive(rows=8), Adaptive(rows=32)
    for drafter in (small, large):
        decoder = Decoder(model, None, drafter, prefill=Prefill(chunk=4))
        assert decoder.generate([prompt], Sampling(1))[0].ids == expected[-1:]
    assert not small.predictions.entries
    learned = [large.predictions.entries[token,][1] for token in prompt]
    assert [max(shares, key=shares.get) for shares in learned] == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_example_drafter(layout):
    assert len((ROOT / "examples/copy_drafter.py").read_text().splitlines()) < 40
    model, prompts = tiny_model(**LAYOUTS[layout]), [[1, 2, 3, 1, 2]]
    (plain,), (copied,) = (Decoder(model, None, d).generate(prompts) for d in (None, CopyDrafter()))
    assert copied.ids == plain.ids and copied.steps < plain.steps


@pytest.mark.parametrize("layout", ["lckv", "sliding"])
def test_the_approximate_mode_limits_passes_and_is_exact_with_enough(layout):
    model, prompt, settings = tiny_model(**LAYOUTS[layout]), [1, 2, 3], Sampling(40)
    (plain,) = Decoder(model).generate([prompt], settings)
    one, enough = (
        Decoder(model, None, Oracle(prompt + plain.ids), approximate=passes).generate(
            [prompt], settings
        )[0]
        for passes in (1, 6)
    )
    assert one.passes == one.steps < 39
    assert enough.ids == plain.ids


@torch.inference_mode()
def test_a_warm_start_turns_keys_to_their_new_position():
    model = tiny_model(num_hidden_layers=2, sharing="index", layer_types="1_1")
    model.model.layers[0].self_attn.o_proj.weight.zero_()  # so that K/V depend on the token alone
    runner, text, tree = Decoder(model, None, Oracle([])).runner, [4, 5, 6, 7, 4], Tree(4)
    runner.reserve(1, 20, 8)
    runner.prefill(0, text[:-1])
    tree.guess([6, 5, 9])
    warm_start(runner.cache, model.ops, [tree], [text])
    guessed = torch.stack(runner.cache.kv[1])[..., 4:7, :].clone()
    runner.step([tree])
    torch.testing.assert_close(guessed, torch.stack(runner.cache.kv[1])[..., 4:7, :])
