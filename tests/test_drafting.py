"""The adaptive drafter on a simulated clock, a user's own drafter, and the approximate mode."""

import functools
import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import LAYOUTS, ROOT, Oracle, tiny_model
from internals import Stepper, calibration, simulate

from nanolook.decoding.approximate import warm_start
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.sampler import Sampler
from nanolook.decoding.tuning import tune
from nanolook.drafters import evidence
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter, Tree
from nanolook.drafters.pacing import Costs, Shape
from nanolook.errors import UserError
from nanolook.examples.copy_drafter import CopyDrafter
from nanolook.kernels import tables


def expected_after(drafter, *context):
    """Each token's chance, to a new sequence."""
    drafter.start([0])
    found = tables.expect(drafter.view, [-1] * (tables.CONTEXT - len(context)) + [*context], 0)
    return dict(zip(found.tokens.tolist(), found.chances.tolist(), strict=True))


def phrases(length):
    draw = random.Random(0)
    stock = [draw.choices(range(300), k=4) for _ in range(12)]
    return [token for _ in range(length // 4) for token in draw.choice(stock)]


def test_the_tree_follows_what_nodes_cost():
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


@pytest.mark.parametrize("seed", range(3))
def test_prices_are_found_on_a_machine_whose_speed_wanders(seed):
    draw, costs, slowdown = random.Random(seed), Costs(1, free_nodes=9), 1.0
    true = {Shape(1, 1): 1.0, Shape(1, 3): 1.02, Shape(1, 8): 1.1, Shape(1, 8, passes=4): 2.2}
    for shape in draw.choices(list(true), weights=[1, 1, 6, 1], k=600):
        slowdown *= draw.lognormvariate(0, 0.04)
        stall = 20 if draw.random() < 0.01 else 1
        costs.record(shape, 0.01 * true[shape] * slowdown * stall * draw.lognormvariate(0, 0.08))
    found = {shape: costs.seconds(shape) / costs.seconds(Shape(1, 1)) for shape in true}
    assert found == pytest.approx(true, rel=0.1)
    assert 1 < costs.seconds(Shape(1, 5)) / costs.seconds(Shape(1, 1)) < 1.15  # it was never timed


def test_it_pauses_where_drafting_loses():
    noise = random.Random(0).choices(range(50), k=2000)
    assert simulate(Adaptive(), noise, lambda tree: 0.5 + len(tree) / 2)[0] < 1.03
    cyclic = Adaptive()
    cyclic.cyclic = True
    assert simulate(cyclic, phrases(2000), lambda tree: tree.passes)[0] < 1.03


def test_it_finds_the_edge_of_a_stair():
    draw = random.Random(0)
    text = [token if draw.random() < 0.6 else draw.randrange(300) for token in phrases(1500)]
    sizes = simulate(Adaptive(), text, lambda tree: 1 if len(tree) <= 12 else 3)[1]
    assert Counter(sizes[-200:])[12] > 180


def test_a_short_answer_is_drafted_from_its_first_step_and_in_few_shapes():
    drafter = Adaptive()
    drafter.on_setup(3.0)
    sizes = simulate(drafter, phrases(130), lambda tree: 1 + len(tree) / 50)[1]
    assert sizes[0] > 3 and sizes.count(1) <= 2 and len(set(sizes)) <= 4


def test_a_first_and_a_last_step_with_no_guesses_need_no_shape_of_their_own(monkeypatch):
    model, drafter, shapes = tune(tiny_model()), Adaptive(), set()
    monkeypatch.setattr(drafter, "timed", lambda seconds, emitted: None)
    decoder = Decoder(model, None, drafter)
    decoder.on_step = lambda step: shapes.add(len(step.tree))
    (done,) = decoder.generate([[1]], Sampling(12))
    assert done.ids == Decoder(model).generate([[1]], Sampling(12))[0].ids
    assert len(shapes) > 1 and len(Stepper.of(decoder).recordings) == 1


def test_a_slow_first_call_does_not_condemn_a_size():
    seen = set()

    def cost(tree):
        first = len(tree) not in seen
        seen.add(len(tree))
        return 50 if first else 1 + len(tree) / 1000

    assert min(simulate(Adaptive(), phrases(1500), cost)[1][-20:]) > 1


def test_full_tables_keep_their_size_and_what_recurs(monkeypatch):
    monkeypatch.setattr(evidence, "BUCKETS", 64)
    drafter = Adaptive(rows=8)
    noise = random.Random(0).choices(range(100, 9999), k=3000)
    sizes = simulate(drafter, [1, 2, 3, 4] * 60 + noise, lambda tree: 1)[1]
    assert max(sizes) == 8
    assert drafter.evidence.tables.keys.shape == (64, tables.WAYS)
    assert drafter.evidence.tables.keys.all()
    drafter.start(noise)  # nor can a long prompt push it out
    after = expected_after(drafter, 1, 2)
    assert max(after, key=after.get) == 3


def test_large_trees_learn_from_the_prompts_own_logits():
    model, prompt = tiny_model(), [1, 6, 4, 7, 2, 5]
    expected = model(torch.tensor([prompt]))[0].argmax(1).tolist()
    small, large = Adaptive(rows=8), Adaptive(rows=32)
    for drafter in (small, large):
        decoder = Decoder(model, None, drafter, prefill=Prefill(chunk=4))
        assert decoder.generate([prompt], Sampling(1))[0].ids == expected[-1:]
    assert not any(expected_after(small, token) for token in prompt)
    learned = [expected_after(large, token) for token in prompt]
    assert [max(chances, key=chances.get) for chances in learned] == expected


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
def test_a_warm_start_rotates_keys_to_their_new_position():
    model = tiny_model(num_hidden_layers=2, sharing="index", layer_types="1_1")
    model.model.layers[0].self_attn.o_proj.weight.zero_()  # so that K/V depend on the token alone
    stepper, tree = Stepper(model), Tree(4)
    stepper.read([4, 5, 6, 7])
    tree.guess([6, 5, 9])
    warm_start(stepper.cache, model.ops, [0], [tree])
    guessed = torch.stack(stepper.cache.kv[1])[..., 4:7, :].clone()
    stepper.step(tree)
    torch.testing.assert_close(guessed, torch.stack(stepper.cache.kv[1])[..., 4:7, :])


def test_one_pass_is_exact_where_the_warm_start_is():
    model, embedded = tiny_model(**LAYOUTS["lckv"]), []
    model.model.embed_tokens.register_forward_hook(lambda _, x, out: embedded.append(out))
    top = model.model.layers[2].self_attn
    for projection in (top.k_proj, top.v_proj):  # so that its K/V depend on the token alone
        projection.register_forward_pre_hook(lambda *_: 9 * embedded[-1])
    prompt, settings = [*range(12), 0], Sampling(40, temperature=1.0)
    whole = Prefill(groups=1)  # the hooks give all the tokens, and not one group's
    (plain,) = Decoder(model, prefill=whole).generate([prompt], settings)
    decoder = Decoder(model, None, Oracle(prompt + plain.ids), prefill=whole, approximate=1)
    (done,) = decoder.generate([prompt], settings)
    assert done.ids == plain.ids and done.passes < 10


@pytest.mark.parametrize("keep", [True, False])
def test_what_one_prompt_taught_serves_the_next_only_if_kept(keep):
    model = tiny_model(vocab_size=2000, initializer_range=0.5)  # its text does not loop
    decoder = Decoder(model, None, Adaptive(rows=8, keep=keep))
    first, again = (decoder.generate([[1, 2, 3]], Sampling(30))[0].steps for _ in range(2))
    assert again < first / 2 if keep else again == first


def test_knowing_the_noise_it_guesses_what_is_sampled(monkeypatch):
    model = tune(tiny_model(num_hidden_layers=1, initializer_range=0.02))  # all are about as likely
    settings = Sampling(250, temperature=1.0)
    (plain,) = Decoder(model).generate([[1]], settings)
    (knowing,) = Decoder(model, None, Adaptive(2)).generate([[1]], settings)
    monkeypatch.setattr(Sampler, "upcoming_noise", lambda *_: [])
    (blind,) = Decoder(model, None, Adaptive(2)).generate([[1]], settings)
    assert knowing.ids == blind.ids == plain.ids
    assert knowing.steps < 160 and blind.steps > 210  # with every guess right, 125


def test_an_edited_sampler_chooses_in_every_mode(monkeypatch):
    model, process = tune(tiny_model()), Sampler.process
    (before,) = Decoder(model).generate([[1]], Sampling(30))
    banned = Counter(before.ids).most_common(1)[0][0]

    @functools.wraps(process)
    def banning(self, logits, paths):
        logits[:, banned] = -100
        return process(self, logits, paths)

    monkeypatch.setattr(Sampler, "process", banning)
    (done,) = Decoder(model, None, Adaptive(4)).generate([[1]], Sampling(30))
    assert banned not in done.ids


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_an_exact_tie_goes_as_in_plain_decoding(kernels):
    model = tiny_model(vocab_size=40, tie_word_embeddings=False)
    model.lm_head.weight.data = model.lm_head.weight.data[:4].repeat(10, 1)
    (done,) = Decoder(tune(model, kernels), None, Adaptive(4)).generate([[1]], Sampling(30))
    assert max(done.ids) < 4


def test_tables_from_a_larger_vocabulary_suggest_no_token_outside_this_one():
    drafter, settings = Adaptive(rows=8), Sampling(40, temperature=1.0)
    Decoder(tune(tiny_model(vocab_size=5000)), None, drafter).generate([[1, 2, 3]], settings)
    model = tune(tiny_model())
    (done,) = Decoder(model, None, drafter).generate([[1, 2, 3]], settings)
    assert done.ids == Decoder(model).generate([[1, 2, 3]], settings)[0].ids


def test_auto_learns_how_far_to_trust_its_evidence():
    noise, drafter = random.Random(0).choices(range(50), k=1500), Adaptive(rows=1)
    simulate(drafter, noise, lambda tree: 1)  # deeper nodes would give the future away

    def surest():
        return np.mean([tables.expect(drafter.view, [t] * 8, 0).chances.max() for t in range(50)])

    learned = surest()
    drafter.evidence.weights[:] = evidence.Evidence().weights  # trusted as at the start
    assert learned < surest() / 2  # in noise, no guess deserves to be sure


def test_auto_learns_whether_its_trees_keep_their_promise():
    drafter, text = Adaptive(rows=8), [*range(30)] * 20
    simulate(drafter, text, lambda tree: 1)
    assert calibration(drafter) > 0.98
    for _ in range(300):
        drafter.timed(1.0, emitted=1)
    assert calibration(drafter) < 0.2


def test_each_sequence_has_the_guesser_that_its_drafter_made():
    prompts, model = [[1, 2, 3], [4, 5]], tiny_model()
    plain = Decoder(model).generate(prompts, Sampling(13))
    oracles = iter(Oracle(prompt + done.ids) for prompt, done in zip(prompts, plain, strict=True))
    drafter = Drafter()
    drafter.max_rows, drafter.guesser = Oracle.max_rows, oracles.__next__
    done = Decoder(model, None, drafter, batch_size=2).generate(prompts, Sampling(13))
    assert [(each.ids, each.steps) for each in done] == [(each.ids, 2) for each in plain]


def test_auto_stays_within_a_lowered_max_rows():
    drafter = Adaptive()
    drafter.max_rows = 4
    assert max(simulate(drafter, phrases(300), lambda tree: 1)[1]) == 3


def test_a_tree_over_max_rows_is_refused():
    drafter = Oracle([1] * 20)
    drafter.max_rows = 7
    with pytest.raises(UserError, match="8 nodes; raise the drafter's max_rows"):
        Decoder(tiny_model(), None, drafter).generate([[1]])
