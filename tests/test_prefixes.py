"""Reusing the K/V of a shared prefix changes no result, and saves what it should."""

import copy
import random

import pytest
import torch
from helpers import LAYOUTS, json_lines, tiny_model
from internals import Stepper

import nanolook
from nanolook import generate
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.drafters.draft_model import DraftModel
from nanolook.kvcache import Streaming
from nanolook.lookahead import Lookahead
from nanolook.measuring.scoring import block_scores

SYSTEM = random.Random(0).choices(range(12), k=40)
SHORT = Sampling(3, logprobs=0)


def cached(decoder, *prompts):
    return [done.cached_tokens for done in decoder.generate(prompts, SHORT)]


def assert_as_new(done, model, prompt, sampling=SHORT, **how):
    (wanted,) = Decoder(model, **how).generate([prompt], sampling)
    assert done.ids == wanted.ids
    assert done.logprobs == pytest.approx(wanted.logprobs, abs=2e-5)


@pytest.mark.parametrize("seed", range(15))
def test_any_mix_of_requests_gives_what_new_decoders_give(seed, capsys):
    rng = random.Random(seed)
    name = list(LAYOUTS)[seed % len(LAYOUTS)]
    plain = tiny_model(**LAYOUTS[name])
    model = tune(copy.deepcopy(plain), rng.choice(["auto", "torch"]))
    # So few passes leave an error that shows wherever a chunk is cut otherwise.
    passes = {"groups": 1, "passes": 2} if seed % 2 else {"sequential": True}
    how = {
        "prefill": Prefill(chunk=8, **passes),
        "streaming": [None, Streaming(2, 30), Streaming(0, 9)][seed % 3],
    }
    drafter = rng.choice([Drafter(), Lookahead(2, 3, 2), Adaptive(3), DraftModel(model, 3)])
    decoder = Decoder(model, None, drafter, rng.choice([1, 3]), **how)
    texts, asked, reused = [SYSTEM[:20]], {}, 0
    for _ in range(7):
        for _ in range(rng.choice([1, 1, 2])):
            earlier = rng.choice(texts[-3:])
            start = earlier[: rng.choice([None, None, rng.randint(1, len(earlier))])]
            prompt = start + rng.choices(range(12), k=rng.choice([0, 1, 9]))
            sampling = Sampling(rng.randint(1, 6), 1.0, seed=rng.randrange(99), logprobs=0)
            asked[decoder.add(prompt, sampling)] = prompt, sampling
        if rng.random() < 0.2:
            decoder.step()
            decoder.cancel(rng.choice(list(asked)))
        while decoder.busy and rng.random() < 0.9:
            for done in (each for each in decoder.step() if isinstance(each, Completion)):
                prompt, sampling = asked[done.index]
                assert_as_new(done, plain, prompt, sampling, **how)
                texts.append(prompt + done.ids)
                reused += done.cached_tokens
    assert "a batch failed" not in capsys.readouterr().err
    assert reused or name == "sliding" or seed % 3 == 2


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_requests_that_arrive_together_read_each_prefix_once(kernels):
    """In the second round, padding the short rest to the long one would overrun its slot."""
    decoder = Decoder(tune(tiny_model(), kernels), batch_size=5)
    fed = Stepper.of(decoder).watch_prompts()
    first, second = SYSTEM + [1] * 20, SYSTEM + [2] * 20
    assert cached(decoder, first, second, second, first, [3, 4]) == [0, 40, 59, 59, 0]
    assert fed == [60, 2, 20, 1, 1]


def test_a_burst_shares_a_prefix_whose_slot_one_of_them_takes():
    decoder = Decoder(tiny_model(), batch_size=4)
    cached(decoder, SYSTEM)
    assert cached(decoder, *([*SYSTEM, last] for last in range(3))) == [40, 40, 40]


def test_a_cache_that_grows_longer_keeps_its_slots_unless_memory_is_short(monkeypatch):
    decoder = Decoder(tiny_model(), batch_size=2)
    cached(decoder, [1] * 9, SYSTEM)
    assert cached(decoder, SYSTEM + SYSTEM[::-1]) + cached(decoder, [1] * 9) == [40, 8]
    monkeypatch.setattr("nanolook.decoding.runner.free_memory", lambda _: 1)
    cached(decoder, SYSTEM * 5)
    assert decoder.runner.cache.shape.slots == 1


def test_a_running_request_gives_its_prefix_and_goes_on():
    model = tiny_model()
    decoder = Decoder(model, batch_size=2)
    long = Sampling(70, logprobs=0)
    decoder.add(SYSTEM, long)
    events = decoder.step() + decoder.step()
    decoder.reserve(8)
    assert decoder.runner.cache.shape.max_length >= len(SYSTEM) + 70
    decoder.add([*SYSTEM[:30], 0, 0], SHORT)
    while decoder.busy:
        events += decoder.step()
    second, first = (each for each in events if isinstance(each, Completion))
    assert second.cached_tokens == 30
    assert_as_new(first, model, SYSTEM, long)
    assert_as_new(second, model, [*SYSTEM[:30], 0, 0])


def test_conversations_that_take_turns_keep_their_own_slots():
    decoder = Decoder(tiny_model(), batch_size=3)
    decoder.reserve(64)
    chats = [[i] * 9 for i in range(3)]
    assert [cached(decoder, chat)[0] for chat in chats] == [0, 0, 0]
    assert cached(decoder, *([*chat, 11] for chat in chats[::-1])) == [9, 9, 9]
    assert cached(decoder, [7] * 9) == [0]  # it replaces the oldest, which is the last chat
    assert cached(decoder, *([*chat, 11] for chat in chats)) == [9, 9, 0]
    decoder.forget_prefixes()
    assert cached(decoder, chats[0]) == [0]


def test_a_cyclic_layout_reuses_whole_chunks_of_prompts():
    decoder = Decoder(tiny_model(**LAYOUTS["lckv"]), prefill=Prefill(chunk=16))
    (done,) = decoder.generate([SYSTEM], Sampling(12))
    assert cached(decoder, SYSTEM + done.ids) == [32]
    assert cached(decoder, SYSTEM + done.ids) == [48]
    assert cached(decoder, SYSTEM[:32]) == [16]


def test_approximate_kv_are_not_reused():
    model = tiny_model(**LAYOUTS["lckv"])
    decoder = Decoder(model, None, Lookahead(), prefill=Prefill(sequential=True), approximate=1)
    (done,) = decoder.generate([SYSTEM], Sampling(12))
    assert cached(decoder, SYSTEM + done.ids) == [40]


def test_a_ring_that_has_wrapped_stays_stale_in_a_shorter_cache():
    model, how = tiny_model(), {"streaming": Streaming(2, 8)}
    decoder = Decoder(model, batch_size=2, **how)
    decoder.runner.reserve(1, 1024)
    (done,) = decoder.generate([SYSTEM], SHORT)
    assert cached(decoder, SYSTEM + done.ids) == [42]
    done, _ = decoder.generate([SYSTEM[:9], [1]], SHORT)
    assert_as_new(done, model, SYSTEM[:9], **how)


def test_a_change_makes_every_slot_stale_even_if_scoring_notices_it_first():
    model = tiny_model(**LAYOUTS["lckv"])
    how = {"prefill": Prefill(sequential=True)}
    decoder = Decoder(model, batch_size=2, **how)
    cached(decoder, [1, 2], SYSTEM[:9])
    model.model.embed_tokens.weight.data.mul_(2)
    block_scores(decoder.runner, [[3, 4, 5]], 1)
    assert cached(decoder, [7]) == [0]
    assert_as_new(decoder.generate([SYSTEM[:9]], SHORT)[0], model, SYSTEM[:9], **how)


@torch.no_grad()
def test_a_write_that_is_undone_in_mid_stream_leaves_nothing_to_reuse():
    model = tiny_model()
    decoder, weight, ids = Decoder(model), model.model.embed_tokens.weight, []
    for token in decoder.stream(SYSTEM, Sampling(6)):
        ids.append(token.id)
        weight.mul_({2: 2.0, 4: 0.5}.get(len(ids), 1.0))
    assert_as_new(decoder.generate([SYSTEM + ids], SHORT)[0], model, SYSTEM + ids)


def test_another_cache_format_starts_afresh():
    model = tune(tiny_model())
    decoder = Decoder(model)
    cached(decoder, SYSTEM)
    tune(model, cache="int8")
    assert_as_new(decoder.generate([SYSTEM], SHORT)[0], model, SYSTEM)


def test_a_request_that_overflows_gives_nothing_to_the_others():
    model = tiny_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[11] = torch.nan
    good = [min(token, 10) for token in SYSTEM]
    decoder = Decoder(model, batch_size=2)
    one = Sampling(1, logprobs=0)
    for prompt in ([*good, 11, 1], good):
        decoder.add(prompt, one)
    bad, done = (each for each in decoder.step() if isinstance(each, Completion))
    assert bad.error
    assert_as_new(done, model, good, one)


def test_hooks_and_a_drafter_of_prompt_predictions_see_every_token():
    model, drafter, seen = tiny_model(), Drafter(), []
    drafter.prompt_top_k = 1
    assert cached(Decoder(model, None, drafter, 2), SYSTEM, SYSTEM, SYSTEM) == [0, 0, 0]
    assert cached(Decoder(model, None, Adaptive(32)), SYSTEM, SYSTEM) == [0, 39]
    model.model.embed_tokens.register_forward_hook(lambda _, ids, x: seen.append(x.shape[1]))
    assert cached(Decoder(model, batch_size=2), SYSTEM, SYSTEM, SYSTEM) == [0, 0, 0]


def test_a_draft_model_reuses_another_slots_prefix():
    model = tiny_model()
    decoder = Decoder(model, None, DraftModel(copy.deepcopy(model), 3), batch_size=2)
    decoder.reserve(64)
    cached(decoder, [*SYSTEM, 1])
    fed = Stepper.of_draft_model(decoder).watch_prompts()
    cached(decoder, [*SYSTEM, 2, 3])
    assert fed[0] == 2


def test_a_long_idle_text_does_not_enlarge_a_batchs_cache():
    decoder = Decoder(tiny_model(), batch_size=4)
    cached(decoder, SYSTEM * 5)
    cached(decoder, [1], [2], [3], [4])
    assert decoder.runner.cache.shape.max_length == 64


def test_samples_and_chat_turns_report_their_cached_tokens(trained, capsys):
    flags = "--num-samples 2 --temperature 1 --max-new-tokens 2 --json".split()
    generate.main(["--ckpt", str(trained), "--prompt", "def wrap(text):", *flags])
    loaded = nanolook.load(trained)
    length = len(loaded.tokenizer.encode("def wrap(text):"))
    lines = json_lines(capsys.readouterr().out)
    assert [line["cached_tokens"] for line in lines] == [0, length - 1]
    turns = [{"role": "user", "content": "Wrap this text. " * 20}]
    fed = Stepper.of(loaded.decoder).watch_prompts()
    turns.append({"role": "assistant", "content": loaded.chat(turns, max_new_tokens=2)})
    loaded.chat([*turns, {"role": "user", "content": "Why?"}], max_new_tokens=2)
    assert fed[1] < fed[0] / 4
