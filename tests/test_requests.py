"""add, step and cancel: whatever the other requests do, each gets the text that it gets alone."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import torch
from helpers import LAYOUTS, Oracle, tiny_model
from internals import Stepper

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling, Token
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.drafters.draft_model import DraftModel
from nanolook.drafters.pacing import Pacer
from nanolook.errors import UserError, notice_once, require
from nanolook.kernels import causal
from nanolook.kvcache import KVCache, Streaming
from nanolook.lookahead import Lookahead
from nanolook.text.tokenizer import load_tokenizer

VOCABULARY = 12
POISON = VOCABULARY  # a token whose embedding is infinite, and which is never sampled
FAULTS = ("start", "propose", "observe", "too large", "bad token", "not finite")
HARMLESS = "a guess that is not finite"


def make_model(layout, kernels="auto"):
    model = tiny_model(vocab_size=VOCABULARY + 1, **LAYOUTS[layout])
    model.model.embed_tokens.weight.data[POISON] = torch.inf
    model.lm_head.weight.data[POISON] = 0
    model.lm_head.bias = torch.nn.Parameter(torch.tensor([0.0] * VOCABULARY + [-1e4]))
    return tune(model, kernels)


def faulty(drafter, faults):
    """Makes it fail on some requests. `faults` has, by their seeds, how and from which length."""

    class Faulty(type(drafter)):
        def on_generation(self, decoder, generation):
            super().on_generation(decoder, generation)
            self.fault, self.length = faults.get(generation.sampler.settings.seed, (None, 0))

        def fails(self, fault, text):
            return self.fault == fault and len(text) >= self.length

        def start(self, text):
            assert self.fault != "start", "planted"
            super().start(text)

        def observe(self, text, tree, predicted):
            assert not self.fails("observe", text), "planted"
            super().observe(text, tree, predicted)

        def propose_batch(self, guessers, texts, max_depths):
            trees = super().propose_batch(guessers, texts, max_depths)
            for guesser, text, tree in zip(guessers, texts, trees, strict=True):
                assert not guesser.fails("propose", text), "planted"
                if guesser.fails("too large", text):
                    tree.padded = 999
                if guesser.fails("bad token", text):
                    tree.tokens[0] = 999
                if guesser.fails("not finite", text):
                    tree.tokens[0] = text[-1] = POISON
                if guesser.fails(HARMLESS, text) and len(text) % 3 == 0:
                    tree.tokens[-1] = POISON
            return trees

    drafter.__class__ = Faulty
    return drafter


def random_sampling(draw, seed):
    return Sampling(
        max_new_tokens=draw.choice([0, 1, 5, 12, 20, 70]),
        temperature=draw.choice([0, 0.7, 1.5]),
        top_k=draw.choice([0, 5]),
        top_p=draw.choice([1, 0.9]),
        min_p=draw.choice([0, 0.05]),
        repetition_penalty=draw.choice([1, 1.4]),
        eos=draw.choice([(), (), (draw.randrange(VOCABULARY),)]),
        logprobs=draw.choice([None, 2]),
        seed=seed,
    )


def check_random_traffic(seed, seen):
    draw = random.Random(seed)
    layout = [*LAYOUTS][seed % len(LAYOUTS)]
    kernels = ["auto", "auto", "torch", "pack,c,graphs"][seed % 4]
    model = make_model(layout, kernels)
    makers = [
        Drafter,
        lambda: Lookahead(2, 3, 2),
        lambda: Adaptive(5),
        Adaptive,
        lambda: Oracle([1, 2, 3] * 60),
        lambda: DraftModel(tune(tiny_model(1)), 3),
    ]
    faults = {}
    drafter = faulty(makers[seed % len(makers)](), faults)
    streaming = draw.choice([None, Streaming(2, 7)])
    how = {"streaming": streaming, "prefill": Prefill(chunk=draw.choice([8, 256]))}
    decoder = Decoder(model, None, drafter, draw.randint(2, 5), **how)

    asked, tokens, done, cancelled = {}, defaultdict(list), {}, set()
    while len(asked) < 10 or decoder.busy:
        while len(asked) < 10 and draw.random() < 0.3:
            prompt = draw.choices(range(VOCABULARY), k=draw.choice([1, 3, 9, 30]))
            sampling = random_sampling(draw, seed=len(asked))
            if draw.random() < 0.1:
                prompt[-1] = POISON
            elif draw.random() < 0.3:
                faults[sampling.seed] = draw.choice(FAULTS), len(prompt) + draw.randint(1, 4)
            elif len(asked) % 3 == 0:
                faults[sampling.seed] = HARMLESS, 0
            asked[decoder.add(prompt, sampling)] = prompt, sampling
        if (live := sorted(asked.keys() - done.keys() - cancelled)) and draw.random() < 0.04:
            index = draw.choice(live)
            cancelled.add(index)
            decoder.cancel(index)
            seen["cancelled under way" if tokens[index] else "cancelled waiting"] += 1
        for event in decoder.step():
            assert event.index not in cancelled and event.index not in done
            if isinstance(event, Token):
                tokens[event.index].append(event.id)
            else:
                done[event.index] = event

    assert done.keys() | cancelled == asked.keys()
    alone = Decoder(model, **how)
    for index, (prompt, sampling) in asked.items():
        if POISON in prompt and sampling.max_new_tokens:
            assert index in cancelled or "not finite" in str(done[index].error)
            continue
        (wanted,) = alone.generate([prompt], sampling)
        found = done.get(index)
        if found and not found.error:
            assert (found.ids, found.finish) == (wanted.ids, wanted.finish), f"seed {seed}"
            assert tokens[index] == found.ids
            tolerance = 1e-4 * (kernels == "torch")  # the C kernels agree bit for bit
            assert found.logprobs == pytest.approx(wanted.logprobs, abs=tolerance, rel=0)
            seen["survived"] += 1
        else:
            assert tokens[index] == wanted.ids[: len(tokens[index])]
        if found and found.error:
            assert found.finish == "error" and sampling.seed in faults, repr(found.error)
            seen[faults[sampling.seed][0]] += 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize("seeds", [range(10, 30), range(10)], ids=str)
def test_requests_that_come_go_and_fail_at_random(seeds):
    seen = Counter()
    for seed in seeds:
        check_random_traffic(seed, seen)
    assert seen.keys() == {"survived", "cancelled under way", "cancelled waiting", *FAULTS}
    assert seen["survived"] > 5 * len(seeds)


def finish(decoder):
    events = []
    while decoder.busy:
        events += decoder.step()
    return {event.index: event for event in events if isinstance(event, Completion)}


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_finished_request_moves_no_others_kv(kernels, monkeypatch):
    decoder = Decoder(make_model("standard", kernels), batch_size=3)
    for count in (2, 9, 9, 4):
        decoder.add([1, 2, 3], Sampling(count))
    decoder.step()
    cache = Stepper.of(decoder).cache
    prompts = cache.kv[0][0][:, :, :3].clone()
    monkeypatch.setattr(KVCache, "copy_from", None)
    done = finish(decoder)
    assert [each.finish for each in done.values()] == ["length"] * 4
    assert Stepper.of(decoder).cache is cache
    assert Stepper.of(decoder).lengths == [3 + 3, 3 + 8, 3 + 8]  # the fourth took the first's slot
    assert cache.kv[0][0][1:, :, :3].equal(prompts[1:])


def test_equal_requests_give_one_text_and_a_runs_repeats_differ():
    decoder, sampling = Decoder(make_model("standard"), batch_size=2), Sampling(12, 1.0)
    first, second = decoder.add([1], sampling), decoder.add([1], sampling)
    done = finish(decoder)
    other = replace(sampling, seed=1)
    run = [each.ids for each in decoder.generate([[1]] * 3, [sampling, sampling, other])]
    assert done[first].ids == done[second].ids == run[0] != run[1]
    assert run[1] == decoder.generate([[1]], replace(sampling, sample=1))[0].ids
    assert run[2] == decoder.generate([[1]], other)[0].ids


def test_each_request_has_its_own_stop_strings(trained):
    decoder = Decoder(tiny_model(vocab_size=400), load_tokenizer(trained), batch_size=2)
    sampling = Sampling(12, 1.0)
    (whole,) = decoder.generate(["def"], sampling)
    stop = whole.text[len(whole.text) // 2 :]
    cut, free = decoder.add("def", replace(sampling, stop=stop)), decoder.add("def", sampling)
    done = finish(decoder)
    assert done[cut].text + stop == done[free].text == whole.text


def test_add_cancel_and_step_work_during_a_run_and_inside_a_step():
    model, sampling = make_model("cla"), Sampling(9, 1.0)
    wanted = [each.ids for each in Decoder(model).generate([[1], [2], [3]], sampling)]
    decoder = Decoder(model, None, Lookahead(), batch_size=3)
    doomed = decoder.add([4], sampling)
    stream = decoder.stream([1], sampling)
    streamed = [next(stream).id]
    added = [decoder.add([2], sampling)]

    def once(_):
        decoder.on_step = None
        decoder.cancel(doomed)
        added.append(decoder.add([3], sampling))

    decoder.on_step = once
    events = decoder.step() + decoder.step()
    streamed += [token.id for token in stream]
    done = finish(decoder)
    assert [streamed, *(done[index].ids for index in added)] == wanted
    assert doomed not in done and doomed not in {event.index for event in events}


def test_a_run_raises_a_failure_after_the_other_prompts_have_finished():
    decoder, events = Decoder(make_model("standard"), batch_size=2), []
    with pytest.raises(UserError, match="not finite"):
        events.extend(decoder.run([[1], [POISON], [2]], Sampling(5)))
    done = {event.index: event.finish for event in events if isinstance(event, Completion)}
    assert done == {0: "length", 1: "error", 2: "length"} and not decoder.busy


def test_a_request_that_cannot_be_served_is_refused_by_add():
    decoder = Decoder(tiny_model(max_position_embeddings=10**13), batch_size=2)
    index = decoder.add([1], Sampling(5))
    decoder.step()
    for prompt, sampling, cause in (
        ([1], Sampling(10**12), "KV cache needs"),
        ([99], Sampling(), "out of range"),
        ([1], Sampling(stop="a"), "tokenizer"),
    ):
        with pytest.raises(UserError, match=cause):
            decoder.add(prompt, sampling)
    assert finish(decoder)[index].ids == Decoder(decoder.model).generate([[1]], Sampling(5))[0].ids


def test_an_interrupted_step_ends_its_requests_and_no_waiting_one():
    model = make_model("standard")
    decoder = Decoder(model)
    running, waiting = decoder.add([1], Sampling(9)), decoder.add([2], Sampling(9))
    decoder.step()

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        decoder.step()
    done = finish(decoder)
    assert done[running].finish == "error"
    assert done[waiting].ids == Decoder(model).generate([[2]], Sampling(9))[0].ids


def test_a_request_whose_tokens_could_not_be_cached_goes_no_further(monkeypatch):
    decoder = Decoder(make_model("standard"), batch_size=2)
    for prompt in ([1], [2]):
        decoder.add(prompt, Sampling(9))
    decoder.step()
    commit = KVCache.commit
    monkeypatch.setattr(KVCache, "commit", lambda c, slots, *rest: commit(c, slots[:1], *rest))
    assert [(len(done.ids), done.finish) for done in finish(decoder).values()] == [(2, "error")] * 2


def test_a_refused_run_and_a_stray_cancel_leave_a_stream_as_it_is():
    decoder = Decoder(make_model("standard"))
    stream = decoder.stream([1], Sampling(9))
    decoder.cancel(next(stream).index)
    with pytest.raises(UserError, match="tokenizer"):
        decoder.generate([[1]], Sampling(stop="a"))
    assert len(list(stream)) == 8
    with pytest.raises(UserError, match="whole number"):
        Sampling(7.5)


def test_a_long_request_takes_no_memory_from_later_ones(monkeypatch):
    decoder = Decoder(tiny_model(max_position_embeddings=10**6), batch_size=4)
    long = decoder.add([1], Sampling(10_000))
    decoder.step()
    room = Stepper.of(decoder).nbytes * 5 // 2
    monkeypatch.setattr("nanolook.hardware.free_memory", lambda device: room)
    indices = [decoder.add([2], Sampling(9))]
    decoder.step()
    decoder.cancel(long)
    indices += [decoder.add([2], Sampling(9)) for _ in range(3)]
    done = finish(decoder)
    (wanted,) = Decoder(decoder.model).generate([[2]], Sampling(9))
    assert [done[index].ids for index in indices] == [wanted.ids] * 4


def test_new_requests_do_not_starve_a_running_one():
    decoder, events = Decoder(make_model("standard"), batch_size=2), []
    index = decoder.add([1], Sampling(5))
    for _ in range(5):
        decoder.add([2], Sampling(1))
        events += decoder.step()
    assert sum(isinstance(each, Token) and each.index == index for each in events) == 5


def test_pytorchs_attention_reads_kv_in_place_around_a_free_slot(monkeypatch):
    decoder, read = Decoder(make_model("standard", "torch"), batch_size=3), set()
    indices = [decoder.add([1, 2], Sampling(4)) for _ in range(3)]
    decoder.step()
    decoder.cancel(indices[1])
    sdpa = causal.sdpa

    def watched(q, keys, values, *args, **how):
        read.update(each.untyped_storage().data_ptr() for each in (keys, values))
        return sdpa(q, keys, values, *args, **how)

    monkeypatch.setattr(causal, "sdpa", watched)
    finish(decoder)
    assert read == {each.data_ptr() for each in Stepper.of(decoder).cache.storage.values()}


def test_auto_may_pause_between_a_failed_batch_and_its_retries(monkeypatch):
    model, prompts = make_model("standard"), [[1, 2, 1, 2], [3, 4, 3, 4]]
    wanted = [each.ids for each in Decoder(model).generate(prompts, Sampling(9))]
    monkeypatch.setattr(Pacer, "should_pause", lambda self, batch: batch == 1)
    model.lm_head.register_forward_hook(lambda _, x, out: require(len(out) == 1, "no memory"))
    done = Decoder(model, None, Adaptive(), batch_size=2).generate(prompts, Sampling(9))
    assert [each.ids for each in done] == wanted


def test_an_approximate_text_does_not_depend_on_the_caches_length():
    model, sampling = tiny_model(max_position_embeddings=999, **LAYOUTS["lckv"]), Sampling(30)
    prompts = [random.Random(seed).choices(range(12), k=20) for seed in range(8)]
    texts = []
    for earlier in (1, 600):
        decoder = Decoder(model, None, Lookahead(), streaming=Streaming(2, 6), approximate=1)
        decoder.generate([[1]], Sampling(earlier, eos=range(12)))
        texts.append([each.ids for each in decoder.generate(prompts, sampling)])
    assert texts[0] == texts[1]


def test_a_request_that_cannot_start_fails_alone(trained, monkeypatch):
    tokenizer = load_tokenizer(trained)
    decoder = Decoder(tiny_model(vocab_size=400), tokenizer, batch_size=3)
    indices = [decoder.add([5], Sampling(4))]
    decoder.step()
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: require(ids != [1], "no") or decode(ids))
    indices += [decoder.add(prompt, Sampling(4)) for prompt in ([1], [6])]
    done = finish(decoder)
    assert [done[index].finish for index in indices] == ["length", "error", "length"]


def test_a_fault_that_only_a_batch_has_is_not_kept_quiet(capsys):
    class Single(Drafter):
        def propose_batch(self, guessers, texts, max_depths):
            assert len(guessers) == 1, "one at a time"
            return super().propose_batch(guessers, texts, max_depths)

    notice_once.cache_clear()
    model, prompts = make_model("standard"), [[1], [2]]
    done = Decoder(model, None, Single(), batch_size=2).generate(prompts, Sampling(5))
    assert [each.ids for each in done] == [
        c.ids for c in Decoder(model).generate(prompts, Sampling(5))
    ]
    assert "a batch failed (one at a time" in capsys.readouterr().err


def test_a_run_that_is_replaced_between_two_steps_does_not_spin(monkeypatch):
    """As when another thread starts a run."""
    decoder = Decoder(tiny_model())

    def taken_over():
        monkeypatch.undo()
        decoder.generate([[2]], Sampling(1))
        monkeypatch.setattr(decoder, "_advance", lambda: pytest.fail("it would step for ever"))

    monkeypatch.setattr(decoder, "_advance", taken_over)
    with pytest.raises(UserError, match="one run at a time"):
        decoder.generate([[1]], Sampling(3))
