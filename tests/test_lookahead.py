"""The published algorithm, and its exactness on every layout."""

import random
from collections import Counter

import pytest
import torch
from helpers import LAYOUTS, naive_logits, tiny_model
from internals import Stepper

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.drafters.draft import Prediction, Tree
from nanolook.kvcache import Streaming
from nanolook.lookahead import POOLS, Lookahead, Window


def test_the_21_node_example():
    drafter = Lookahead(W=5, N=4, G=5)
    text = [1, 2, 3, 4, 1, 5, 6, 7, 1]
    drafter.start(text)
    tree = drafter.propose(text, max_depth=100)
    parents = [-1, 0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 15, 16, 0, 18, 19]
    positions = [0, 1, 2, 3, 4, 1, 2, 3, 4, 5, 2, 3, 4, 5, 6, 1, 2, 3, 1, 2, 3]
    assert tree.parents == parents
    assert tree.wanted == [0, *range(10, 21)]
    assert tree.tokens[15:] == [2, 3, 4, 5, 6, 7]
    mask = """
        #....................
        ##...................
        ###..................
        ####.................
        #####................
        #....#...............
        ##....#..............
        ###....#.............
        ####....#............
        #####....#...........
        #....#....#..........
        ##....#....#.........
        ###....#....#........
        ####....#....#.......
        #####....#....#......
        #..............#.....
        #..............##....
        #..............###...
        #.................#..
        #.................##.
        #.................###
    """.split()
    assert [line.split()[-1] for line in tree.picture().splitlines()[1:]] == mask

    model, masks = tiny_model(), []
    attention = model.ops.attention
    stepper = Stepper(model, max_nodes=21)
    stepper.read(text[:-1])
    model.ops.attention = lambda q, kv, mask, *rest: masks.append(mask) or attention(q, kv, mask)
    assert stepper.step(tree).shape == (1, 12, 12)
    assert masks[0].query_positions.tolist() == [[8 + position for position in positions]]
    assert masks[0] is masks[1] is masks[2]
    seen = ["".join(".#"[bit] for bit in row) for row in masks[0].visible[0].tolist()]
    assert seen == ["#" * 8 + row for row in mask]


def test_the_window_moves_up_and_leaves_its_columns_as_grams():
    window, tree = Window(2, 3, [0], recompute=False), Tree(9)
    window.levels = [[0, 1], [2, 3]]
    window.add_to(tree)
    predicted = {2: Prediction([4], [1.0]), 3: Prediction([5], [1.0])}
    assert window.advance(predicted) == [(9, 2, 4), (1, 3, 5)]
    assert window.levels == [[2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("policy", "kept", "chosen"),
    [("recent", [3, 2, 4], 4), ("fifo", [2, 3, 4], 4), ("frequent", [1, 2, 4], 1)],
)
def test_pool_policies(policy, kept, chosen):
    pool = POOLS[policy](3)
    for tail in (1, 1, 1, 2, 3, 2, 4):
        pool.add((0, tail))
    assert [tail for (tail,) in pool.entries[0]] == kept
    assert pool.choose(pool.entries[0], 1) == [(chosen,)]
    assert pool.choose(pool.entries[0], 0) == []


def draw_case(seed):
    draw = random.Random(seed)
    layers = draw.randint(2, 5)
    entries = [f"{draw.randrange(layers)}{draw.choice(['', '', 's'])}" for _ in range(layers)]
    model = tiny_model(
        seed,
        vocab_size=draw.choice([4, 6, 12]),
        num_hidden_layers=layers,
        num_key_value_heads=draw.choice([1, 2, 4]),
        sharing="index",
        layer_types="_".join(entries),
        sliding_window=draw.randint(1, 6),
        force_nodiag=draw.random() < 0.3,
    )
    drafter = Lookahead(
        W=draw.randint(1, 5),
        N=draw.randint(2, 5),
        G=draw.randint(1, 5),
        pool_size=draw.randint(1, 8),
        pool=draw.choice(list(POOLS.values())),
        seed_pool=draw.random() < 0.8,
        trim=draw.choice([0, 0, 2]),
        recompute_window=seed % 4 == 1,
    )
    prompt = draw.choices(range(model.config.vocab_size), k=draw.randint(1, 12))
    streaming = Streaming(draw.randint(0, 3), draw.randint(1, 8)) if seed % 3 == 0 else None
    return model, drafter, prompt, streaming, draw.choice(["torch", "auto", "pack,graphs"])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("seeds", [60, 20])
def test_lookahead_gives_plain_decodings_tokens(seeds):
    settings, full_depth = Sampling(max_new_tokens=30), Counter()
    for seed in range(seeds):
        model, drafter, prompt, streaming, kernels = draw_case(seed)
        (plain,) = Decoder(model, streaming=streaming).generate([prompt], settings)
        decoder = Decoder(tune(model, kernels), drafter=drafter, streaming=streaming)
        tokens = list(decoder.stream(prompt, settings))
        assert [token.id for token in tokens] == plain.ids, f"seed {seed}"

        layout = model.config.layout
        past_any_window = "".join(".g"[token.guessed] for token in tokens[8:])
        if drafter.N > 2 and "g" * (drafter.N - 1) in past_any_window:
            full_depth["cyclic" if layout.spans else "one pass"] += 1
            full_depth["sliding"] += any(role.window for role in layout.roles)
            full_depth["streaming"] += bool(streaming)
    assert len(full_depth) == 4 and min(full_depth.values()) >= seeds / 20, full_depth


def worst_candidate_error(seed):
    """Over all steps, how far a candidate's logits are from the token-by-token ones."""
    model, drafter, prompt, streaming, kernels = draw_case(seed)
    reference, rule = draw_case(seed)[0], vars(streaming) if streaming else {}
    decoder = Decoder(
        tune(model, kernels), None, drafter, streaming=streaming, prefill=Prefill(sequential=True)
    )
    errors = [0.0]

    def check(cached, tree, logits):
        node = max(reversed(tree.candidates), key=tree.depths.__getitem__)
        exact = naive_logits(reference, [*cached, tree.tokens[0], *tree.path(node)], **rule)
        while node >= 0:
            expected = exact[len(cached) + tree.depths[node]]
            errors.append(float((logits[tree.wanted.index(node)] - expected).abs().max()))
            node = tree.parents[node]

    Stepper.of(decoder).watch_steps(check)
    decoder.generate([prompt], Sampling(max_new_tokens=14))
    return max(errors)


def test_candidates_have_sequential_logits():
    assert max(map(worst_candidate_error, range(24))) < 1e-4


def test_that_check_fails_with_one_pass_too_few(monkeypatch):
    enough = Tree.passes.fget
    monkeypatch.setattr(Tree, "passes", property(lambda tree: max(enough(tree) - 1, 1)))
    assert sum(worst_candidate_error(seed) > 1e-3 for seed in range(12)) >= 4


@pytest.mark.parametrize("name", LAYOUTS)
def test_nodes_that_need_no_logits_leave_after_the_last_producer(name):
    model, rows = tiny_model(**LAYOUTS[name]), {}
    for i, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda _, x, y, i=i: rows.update({i: y.shape[1]}))
    decoder = Decoder(model, drafter=Lookahead(W=5, N=4, G=0), prefill=Prefill(groups=1))
    last, tokens = model.config.layout.producers[-1], decoder.stream(list(range(9)))
    for every, wanted in ((9, 1), (15, 6)):  # the prompt, then a step
        next(tokens)
        assert rows == {i: every if i < last else wanted for i in range(4)}


def test_trimming_really_skips_attention():
    model, queries = tiny_model(), []
    attention = model.ops.attention
    model.ops.attention = lambda q, *rest: queries.append(q.shape[1]) or attention(q, *rest)
    tokens = Decoder(model, drafter=Lookahead(W=5, N=4, G=0, trim=3)).stream([1, 2, 3])
    next(tokens), next(tokens)
    assert queries[-4:] == [15, 6, 6, 6]


@torch.inference_mode()
def test_a_span_runs_once_a_level_of_candidates():
    model = tiny_model(**LAYOUTS["lckv"])
    (done,) = Decoder(model, drafter=Lookahead(G=0)).generate([[1, 2]], Sampling(10))
    assert done.passes == done.steps == 9


def test_the_windows_grams_enter_the_pool_and_come_back_as_candidates():
    drafter = Lookahead(W=2, N=3, G=2, seed_pool=False)
    drafter.start([9])
    drafter.window.levels = [[0, 1], [2, 3]]
    tree = drafter.propose([9], max_depth=9)
    assert list(tree.candidates) == [0]
    drafter.observe([9, 1], tree, {2: Prediction([4], [1.0]), 3: Prediction([5], [1.0])})
    tree = drafter.propose([9, 1], max_depth=9)
    assert [tree.path(node) for node in tree.candidates] == [[], [3], [3, 5]]


def test_the_window_alone_saves_steps():
    (done,) = Decoder(tiny_model(), drafter=Lookahead(seed_pool=False)).generate([[1, 2, 3]])
    assert done.steps < 0.8 * len(done.ids)


def test_the_outputs_grams_enter_the_pool_too():
    drafter = Lookahead(W=1, N=3, G=5)
    drafter.start([9])
    tree = drafter.propose([9], max_depth=9)
    drafter.observe([9, 1, 2, 3, 1], tree, {row: Prediction([0], [1.0]) for row in tree.wanted})
    tree = drafter.propose([9, 1, 2, 3, 1], max_depth=9)
    assert [tree.path(node) for node in tree.candidates] == [[], [2], [2, 3]]
