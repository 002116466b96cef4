"""Stops, limits, batches, chat and streams: each against plain decoding."""

import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import LAYOUTS, Oracle, naive_logits, tiny_model
from internals import Stepper, block_scores

from nanolook.checkpoint import load_model, save_checkpoint
from nanolook.decoding.convergence import Convergence
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.drafters.draft_model import DraftModel
from nanolook.errors import UserError
from nanolook.kvcache import Streaming
from nanolook.lookahead import Lookahead
from nanolook.measuring.scoring import stream_losses
from nanolook.text.stream import TextStream
from nanolook.text.tokenizer import load_tokenizer
from nanolook.tree import Tree

DRAFTERS = {
    "lookahead": Lookahead,
    "recomputed": lambda: Lookahead(recompute_window=True),
    "N=2": lambda: Lookahead(N=2),
    "W=1": lambda: Lookahead(W=1),
    "G=0": lambda: Lookahead(G=0),
    "smallest": lambda: Lookahead(1, 2, 1),
    "auto": Adaptive,
    "auto, 24 nodes": lambda: Adaptive(rows=24),
}
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], [], [7], [2, 7], [1] * 8, [*range(12)] * 3, [7]]
VARIED = {"temperature": 1.0, "seed": 3}  # greedy text from random weights soon loops
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def ids_of(decoder, prompts, *args, **settings):
    return [done.ids for done in decoder.generate(prompts, Sampling(*args, **settings))]


@pytest.mark.one_in(7)
@every_layout
@pytest.mark.parametrize("drafter", DRAFTERS.values(), ids=DRAFTERS)
def test_prompts_of_any_length_one_after_another(layout, drafter):
    model = tiny_model(**layout)
    fresh = [ids_of(Decoder(model), [prompt], 12)[0] for prompt in PROMPTS[:5]]
    decoder = Decoder(model, drafter=drafter())
    assert [ids_of(decoder, [prompt], 12)[0] for prompt in PROMPTS[:5]] == fresh


def test_an_empty_prompt_is_bos_alone():
    decoder = Decoder(tiny_model(bos_token_id=5))
    assert ids_of(decoder, [[]], 8) == ids_of(decoder, [""], 8) == ids_of(decoder, [[5]], 8)


@pytest.mark.one_in(3)
@every_layout
@pytest.mark.parametrize("kernels", ["auto", "pack,graphs"])
def test_a_seed_gives_one_text_in_every_mode_and_batch(layout, kernels):
    settings = {"temperature": 0.8, "top_k": 6, "top_p": 0.9, "repetition_penalty": 1.3, "eos": [4]}
    expected = ids_of(Decoder(tiny_model(**layout)), PROMPTS, 20, **settings)
    assert len(set(map(len, expected))) > 1  # they finish at different times
    model = tune(tiny_model(**layout), kernels)
    for drafter, batch in ((Drafter(), 3), (Lookahead(), 1), (Lookahead(), 8), (Adaptive(8), 3)):
        assert ids_of(Decoder(model, None, drafter, batch), PROMPTS, 20, **settings) == expected
    assert ids_of(Decoder(model), PROMPTS, 20, seed=1, **settings) != expected


@every_layout
def test_an_eos_in_the_middle_of_an_accepted_run(layout):
    model, prompt = tiny_model(vocab_size=50, **layout), [1, 2, 3]
    (free,) = ids_of(Decoder(model), [prompt], 20, **VARIED)
    place = next(i for i in (3, 4, 2, 9, 10) if free[i] not in free[:i])
    unused = next(token for token in range(50) if token not in free)
    for eos in ([free[place]], [unused, free[place]]):
        decoder = Decoder(model, drafter=Oracle(prompt + free))
        (done,) = decoder.generate([prompt], Sampling(20, eos=eos, **VARIED))
        assert (done.ids, done.finish) == (free[: place + 1], "eos")
        assert done.steps < place
        assert Stepper.of(decoder).lengths == [len(prompt) + place]  # nothing past the stop


def test_an_eos_inside_the_prompt_stops_nothing():
    model, prompt = tiny_model(vocab_size=50), [1, 49, 3, 49]
    (free,) = ids_of(Decoder(model), [prompt], 10)
    assert 49 not in free
    assert ids_of(Decoder(model, drafter=Lookahead()), [prompt], 10, eos=[49]) == [free]


@pytest.mark.parametrize("limit", [0, 1, 2, 3])
@pytest.mark.parametrize("drafter", DRAFTERS.values(), ids=DRAFTERS)
def test_never_a_token_too_many(trained, limit, drafter):
    model, tokenizer = tiny_model(vocab_size=400), load_tokenizer(trained)
    (plain,) = ids_of(Decoder(model, tokenizer), ["a a a a a a a a"], 4)
    oracle = Oracle(tokenizer.encode("a a a a a a a a") + plain)
    for each in (drafter(), oracle):
        assert ids_of(Decoder(model, tokenizer, each), ["a a a a a a a a"], limit) == [
            plain[:limit]
        ]


def test_a_stop_string_that_spans_two_steps(trained):
    model, tokenizer = tiny_model(vocab_size=400), load_tokenizer(trained)
    with torch.no_grad():  # whole pieces only, no bytes
        model.lm_head.weight[:259] = 0
        model.lm_head.weight *= 5
    prompt = tokenizer.encode("def ")
    free = list(Decoder(model, tokenizer).stream(prompt, Sampling(20, **VARIED)))
    text, stop = "".join(token.text for token in free), free[6].text + free[7].text[:1]
    assert text.index(stop) == sum(len(token.text) for token in free[:6])
    for drafter, steps in ((Drafter(), 7), (Oracle(prompt + [token.id for token in free]), 2)):
        settings = Sampling(20, stop=["never", stop], **VARIED)
        (done,) = Decoder(model, tokenizer, drafter).generate([prompt], settings)
        assert (done.text, done.finish, done.steps) == (text[: text.index(stop)], "stop", steps)
        assert done.ids == [token.id for token in free[:8]]


@pytest.mark.one_in(3)
@every_layout
@pytest.mark.parametrize("drafter", DRAFTERS.values(), ids=DRAFTERS)
def test_generation_reaches_the_last_position(layout, drafter):
    model, prompt = tiny_model(max_position_embeddings=20, **layout), [1, 2, 3] * 4
    decoder, trees = Decoder(model, drafter=drafter()), []
    decoder.on_step = lambda step: trees.append(step.tree)
    (done,) = decoder.generate([prompt], Sampling(100))
    assert (len(done.ids), done.finish) == (8, "context")
    assert [done.ids] == ids_of(Decoder(model), [prompt], 100)
    assert all(tree.depths[node] <= tree.max_depth <= 6 for tree in trees for node in tree.computed)


def test_a_prompt_that_is_too_long():
    with pytest.raises(UserError, match=r"25 tokens.*context of 20.*--window"):
        Decoder(tiny_model(max_position_embeddings=20)).generate([[1] * 25])


@pytest.mark.parametrize("checkpoint", ["trained", "smol"])
def test_characters_split_across_tokens(checkpoint, request):
    tokenizer = load_tokenizer(request.getfixturevalue(checkpoint))
    text = " naïve 👩‍🔬🎉 龘靐齉 你好，世界\n\tdone 🙂"  # noqa: RUF001
    ids = tokenizer.encode_plain(text)
    assert any("\ufffd" in tokenizer.decode([token]) for token in ids)
    stream = TextStream(tokenizer, tokenizer.encode("Say:"), stop=())
    assert "".join(stream.push(token, i == len(ids)) for i, token in enumerate(ids, 1)) == text


@pytest.mark.one_in(4)
@every_layout
@pytest.mark.parametrize("drafter", [Drafter, Lookahead, Adaptive])
def test_a_kept_cache_equals_a_fresh_prefill(layout, drafter):
    model, exact = tiny_model(**layout), Prefill(sequential=True)
    chat = Decoder(model, None, drafter(), prefill=exact)
    fed = Stepper.of(chat).watch_prompts()
    text = []
    for turn in ([1, 2, 3], [4] * 60, [5, 6]):
        text = text + turn
        (answer,) = ids_of(chat, [text], 9, **VARIED)
        assert [answer] == ids_of(Decoder(model, prefill=exact), [text], 9, **VARIED)
        text = text + answer
    assert fed == [3, 61, 3]
    edited = [9, *text[1:]]
    assert ids_of(chat, [edited], 9) == ids_of(Decoder(model, prefill=exact), [edited], 9)


@every_layout
@pytest.mark.parametrize(("sink", "window"), [(4, 7), (0, 3), (2, 1)])
@torch.inference_mode()
def test_streaming_follows_the_definition(layout, sink, window):
    model = tiny_model(max_position_embeddings=16, **layout)
    prefill = Prefill(chunk=8, sequential=True)
    ids = torch.randint(12, (40,)).tolist()
    logits = Stepper(model, 1, Streaming(sink, window), prefill).read(ids, all_logits=True)
    torch.testing.assert_close(logits, naive_logits(model, ids, sink, window), atol=1e-4, rtol=0)


def test_a_stream_goes_past_the_context_in_the_same_memory():
    model, streaming = tiny_model(max_position_embeddings=32), Streaming(4, 16)
    plain = Decoder(model, streaming=streaming)
    fast = Decoder(model, drafter=Lookahead(), streaming=streaming, prefill=Prefill(chunk=8))
    ids_of(fast, [[1, 2]], 30)
    nbytes = Stepper.of(fast).nbytes
    assert ids_of(fast, [[1, 2]], 400, **VARIED) == ids_of(plain, [[1, 2]], 400, **VARIED)
    assert Stepper.of(fast).nbytes == nbytes


@pytest.mark.parametrize("name", ["standard", "cla", "yoco"])
def test_chunks_do_not_change_a_layout_with_no_cycle(name):
    model = tiny_model(**LAYOUTS[name])
    whole, chunked = (Decoder(model, prefill=Prefill(chunk)) for chunk in (256, 5))
    assert ids_of(whole, PROMPTS, 5) == ids_of(chunked, PROMPTS, 5)


@torch.inference_mode()
def test_a_tolerance_ends_the_passes_early_and_stays_close():
    model, calls = tiny_model(initializer_range=0.02, **LAYOUTS["lckv"]), []
    model.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
    logits, passes = [], []
    for how in ({"passes": 9}, {"tolerance": 0.1}, {"tolerance": 1e-9, "passes": 3}):
        stepper = Stepper(model, prefill=Prefill(groups=1, **how))
        calls.clear()
        logits.append(stepper.read([*range(12)] * 3))
        passes.append(len(calls))
    assert passes[0] == 9 and 2 < passes[1] < 7 and passes[2] == 3
    torch.testing.assert_close(*logits[:2], atol=1e-2, rtol=0)


@torch.inference_mode()
def test_use_sequential_makes_training_and_prompts_exact():
    ids, errors = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3], {}
    for sequential in (False, True):
        model = tiny_model(forward_passes=0, use_sequential=sequential, **LAYOUTS["lckv"])
        exact = naive_logits(model, ids)
        found = (
            model(torch.tensor([ids]))[0, -1],
            Stepper(model, prefill=Prefill(groups=1, passes=2)).read(ids)[0],
        )
        errors[sequential] = [(logits - exact[-1]).abs().max() for logits in found]
    assert max(errors[True]) < 1e-4 and min(errors[False]) > 1e-2


def test_a_kept_cache_starts_afresh_where_its_ring_has_lost_the_shared_tokens():
    model = tiny_model(vocab_size=50)
    how = {"streaming": Streaming(2, 6), "prefill": Prefill(chunk=4)}
    chat, text = Decoder(model, **how), [*range(40)]
    ids_of(chat, [text], 9)
    assert ids_of(chat, [text[:12]], 9) == ids_of(Decoder(model, **how), [text[:12]], 9)


def test_the_drafter_hears_what_each_step_took_and_gave():
    model, heard = tiny_model(), []
    (plain,) = ids_of(Decoder(model), [[1]], 10)
    drafter = Oracle([1, *plain])
    drafter.timed = lambda seconds, emitted: heard.append((seconds, emitted))
    (done,) = Decoder(model, None, drafter).generate([[1]], Sampling(10))
    seconds, emitted = zip(*heard, strict=True)
    assert emitted == (6, 3) and sum(seconds) == done.decode_s


@pytest.mark.parametrize("intruder", ["stream", "generate", "scoring"])
def test_a_stream_that_has_lost_the_cache_says_so(intruder):
    decoder, settings = Decoder(tiny_model(), None, Lookahead()), Sampling(9)
    (wanted,) = decoder.generate([[5, 6]], settings)
    first = decoder.stream([1, 2, 3], settings)
    next(first)
    second = decoder.stream([5, 6], settings)
    if intruder == "stream":
        next(second)
    elif intruder == "generate":
        assert decoder.generate([[5, 6]], settings)[0].ids == wanted.ids
    else:
        stream_losses(Stepper.of(decoder).runner, [4, 5, 6])
    with pytest.raises(UserError, match="one run at a time"):
        next(first)
    assert [token.id for token in second] == wanted.ids[intruder == "stream" :]


def test_a_run_cannot_start_inside_anothers_step_but_can_on_its_own_decoder():
    model, settings = tiny_model(), Sampling(9)
    decoder, prompts = Decoder(model), [[1, 2, 3], [5, 6]]
    wanted = [each.ids for each in decoder.generate(prompts, settings)]
    pairs = zip(*(Decoder(model).stream(prompt, settings) for prompt in prompts), strict=True)
    assert [(a.id, b.id) for a, b in pairs] == list(zip(*wanted, strict=True))

    def as_another_thread_would(_):
        with pytest.raises(UserError, match="one run at a time"):
            decoder.generate(prompts, settings)

    decoder.on_step = as_another_thread_would
    assert [each.ids for each in decoder.generate(prompts, settings)] == wanted


@pytest.mark.one_in(3)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("layout", ["standard", "lckv"])
def test_a_weight_that_is_not_finite_gives_an_error_and_no_text(kernels, layout, tmp_path):
    draw = random.Random(0)
    for name, _ in tiny_model(**LAYOUTS[layout]).named_parameters():
        model = tiny_model(**LAYOUTS[layout])
        weight = model.get_parameter(name).data
        (weight[1] if "embed" in name else weight.view(-1))[draw.randrange(32)] = torch.nan
        if kernels == "auto":  # loading knows nothing of kernels
            save_checkpoint(tmp_path, model.config, model.state_dict())
            with pytest.raises(UserError, match=f"{name} is not finite"):
                load_model(tmp_path)
        decoder = Decoder(tune(model, kernels), None, draw.choice([Drafter, Lookahead, Adaptive])())
        settings = draw.choice([Sampling(3), Sampling(3, 0.8, 5, 0.9, 1.2)])
        with pytest.raises(UserError, match="not finite"):
            decoder.generate([[1, 2, 3]], settings)
            pytest.fail(name)
    with pytest.raises(UserError, match="not finite"):
        block_scores(model, [[1, 2, 3, 4]], 1)


def test_a_decoder_works_again_after_such_an_error():
    model, settings = tiny_model(), Sampling(2)
    (wanted,) = Decoder(model).generate([[2]], settings)
    unused = min({*range(3, 12)} - {*wanted.ids})
    model.model.embed_tokens.weight.data[unused] = torch.inf
    decoder = Decoder(model, batch_size=2)
    with pytest.raises(UserError, match="not finite"):
        decoder.generate([[unused] * 9] * 2, settings)
    assert decoder.generate([[2], [2] * 8], settings)[0].ids == wanted.ids


def overflowing(layout, part):
    """A float16 model that overflows on token 0 alone, and never predicts it."""
    model = tiny_model(**LAYOUTS[layout])
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[0, 0] = 100
        model.get_parameter(f"model.layers.0.self_attn.{part}.weight")[0, 0] = 60_000
        model.lm_head.weight[0] = 0
    return model.half()


class Unlucky(Drafter):
    max_rows = 6
    top_k = 2

    def propose(self, text, max_depth):
        tree = Tree(text[-1], max_depth)
        tree.guess([len(text) % 11 + 1])
        if len(text) % 3:
            tree.guess([0, 5])
            tree.scratch(0, 0)
        return tree


@pytest.mark.parametrize("kernels", ["auto", "torch", "graphs"])
@pytest.mark.parametrize("layout", ["standard", "lckv"])
@pytest.mark.parametrize("part", ["k_proj", "v_proj"])
def test_a_guess_that_overflows_changes_nothing(kernels, layout, part):
    model = tune(overflowing(layout, part), kernels)
    prompts = [[1, 2, 3, 4, 5], [7]]
    for streaming in (None, Streaming(1, 4)):
        wanted = ids_of(Decoder(model, streaming=streaming), prompts, 8)
        decoder = Decoder(model, None, Unlucky(), 2, streaming)
        assert ids_of(decoder, prompts, 8) == wanted
        with pytest.raises(UserError, match="not finite"):
            decoder.generate([[1, 0, 2]])


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_ctrl_c_in_a_prompt_that_overflows_spares_the_next(kernels, monkeypatch):
    model = tune(overflowing("lckv", "v_proj"), kernels)
    decoder = Decoder(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Convergence, "again", Mock(side_effect=KeyboardInterrupt))
        decoder.generate([[1, 0] * 20], Sampling(4))
    assert ids_of(decoder, [[1], [2, 3] * 3], 4) == ids_of(Decoder(model), [[1], [2, 3] * 3], 4)


def test_a_draft_model_that_overflows_changes_nothing():
    model, prompts = tune(tiny_model()), [[1, 0, 2, 0], [3]]
    drafter = DraftModel(tune(overflowing("standard", "v_proj")), 4)
    assert ids_of(Decoder(model, drafter=drafter), prompts, 8) == ids_of(Decoder(model), prompts, 8)
    assert np.isfinite(drafter.evidence.tables.probs).all()
    assert np.isfinite(drafter.evidence.weights).all()


@pytest.mark.parametrize("layout", ["standard", "lckv"])
def test_padding_that_overflows_changes_no_score(layout):
    model, blocks = overflowing(layout, "v_proj"), [[1, 2, 3, 4, 5, 6], [7, 8, 9]]
    together, alone = (block_scores(model, blocks, batch_size) for batch_size in (2, 1))
    torch.testing.assert_close(together, alone, atol=0.02, rtol=0)


def test_a_seed_is_its_value_whatever_its_type():
    def text(seed, **how):
        (done,) = Decoder(tiny_model()).generate([[1]], Sampling(12, 1.0, seed=seed, **how))
        return done.ids

    assert text(1) == text(np.int64(1)) == text(torch.tensor(1), sample=np.int8(0)) != text(2)
    assert len(text(1, eos=np.int64(text(1)[0]))) == 1
    assert len(text(1, eos=torch.tensor(text(1)[0]))) == 1
    with pytest.raises(UserError, match="seed is '1'"):
        text("1")
