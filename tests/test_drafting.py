"""The adaptive drafter on a simulated clock, a user's own drafter, and the approximate mode."""

import itertools
import random

import pytest
import torch
from helpers import LAYOUTS, ROOT, Oracle, tiny_model

from nanolook.decoding.approximate import warm_start
from nanolook.decoding.decode import Decoder, Prefill, walk
from nanolook.decoding.generation import Sampling
from nanolook.drafters.adaptive import WIDTH, WINDOW_W, Adaptive
from nanolook.drafters.draft import Drafter, Prediction, Tree
from nanolook.errors import UserError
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


def test_a_machine_that_slows_down_does_not_stop_it_drafting():
    draw, steps = random.Random(0), itertools.count()
    text = [token if draw.random() < 0.35 else draw.randrange(300) for token in phrases(400)]

    def cost(tree):
        return (0.95 + 0.05 * len(tree)) * (1 if next(steps) < 30 else 3)

    sizes = simulate(Adaptive(), text, cost)[1]
    assert sizes.count(1) < len(sizes) / 4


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


def test_one_pass_is_exact_where_the_warm_start_is():
    model, embedded = tiny_model(**LAYOUTS["lckv"]), []
    model.model.embed_tokens.register_forward_hook(lambda _, x, out: embedded.append(out))
    top = model.model.layers[2].self_attn
    for projection in (top.k_proj, top.v_proj):  # so that its K/V depend on the token alone
        projection.register_forward_pre_hook(lambda *_: 9 * embedded[-1])
    prompt, settings = [*range(12), 0], Sampling(40, temperature=1.0)
    (plain,) = Decoder(model).generate([prompt], settings)
    decoder = Decoder(model, None, Oracle(prompt + plain.ids), approximate=1)
    (done,) = decoder.generate([prompt], settings)
    assert done.ids == plain.ids and done.passes < 10


@pytest.mark.parametrize("keep", [True, False])
def test_what_one_prompt_taught_serves_the_next_only_if_kept(keep):
    model = tiny_model(vocab_size=2000, initializer_range=0.5)  # its text does not loop
    decoder = Decoder(model, None, Adaptive(rows=8, keep=keep))
    first, again = (decoder.generate([[1, 2, 3]], Sampling(30))[0].steps for _ in range(2))
    assert again < first / 2 if keep else again == first


def test_autos_window_gets_idle_rows_and_its_grams_become_guesses():
    drafter, text = Adaptive(rows=16), [*range(20)]
    drafter.start(text)
    (tree,) = drafter.propose_batch([drafter], [text], [9])
    top = [row for row in tree.wanted if row not in tree.candidates]
    assert len(top) == WINDOW_W
    text.append(tree.tokens[top[0]])
    predicted = {row: Prediction([777 if row in top else text[-1]], [1.0]) for row in tree.wanted}
    drafter.observe(text, tree, predicted)
    (tree,) = drafter.propose_batch([drafter], [text], [9])
    assert 777 in tree.candidates[0]


def test_auto_learns_how_far_to_trust_its_evidence():
    noise, drafter = random.Random(0).choices(range(50), k=1500), Adaptive(rows=8)
    simulate(drafter, noise, lambda tree: 1)

    def surest():
        return sum(max(drafter.expect((token,), False)[0].values()) for token in range(50)) / 50

    learned = surest()
    drafter.weights = Adaptive().weights  # the same tables, trusted as at the start
    assert learned < surest() / 2  # in noise, no guess deserves to be sure


def test_auto_learns_which_rows_keep_their_promise():
    drafter = Adaptive(rows=8)
    simulate(drafter, [*range(30)] * 20, lambda tree: 1)
    assert drafter.trust.of(4) > 0.95 > Adaptive().trust.of(4)


def test_each_sequence_has_the_guesser_that_its_drafter_made():
    prompts, model = [[1, 2, 3], [4, 5]], tiny_model()
    plain = Decoder(model).generate(prompts, Sampling(13))
    oracles = iter(Oracle(prompt + done.ids) for prompt, done in zip(prompts, plain, strict=True))
    drafter = Drafter()
    drafter.max_rows, drafter.guesser = Oracle.max_rows, oracles.__next__
    done = Decoder(model, None, drafter, batch_size=2).generate(prompts, Sampling(13))
    assert [(each.ids, each.steps) for each in done] == [(each.ids, 2) for each in plain]


def test_a_tree_over_max_rows_is_refused():
    drafter = Oracle([1] * 20)
    drafter.max_rows = 7
    with pytest.raises(UserError, match="8 rows; raise the drafter's max_rows"):
        Decoder(tiny_model(), None, drafter).generate([[1]])
