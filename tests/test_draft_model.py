"""`--draft` and `--drafter`: guesses from a second model, and from a user's class."""

import itertools
import json
import shutil
import time

import pytest
import torch
from helpers import LAYOUTS, json_lines, naive_logits, tiny_model
from internals import Stepper

from nanolook import generate
from nanolook.checkpoint import save_checkpoint
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.runner import Runner
from nanolook.decoding.tuning import tune
from nanolook.drafters import draft_model
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft_model import DraftModel
from nanolook.drafters.pacing import Pacer
from nanolook.kernels.runtime.replay import Replays
from nanolook.kvcache import Streaming
from nanolook.text.tokenizer import load_tokenizer
from nanolook.training.run_tokenizer import train_tokenizer

VARIED = {"vocab_size": 500, "initializer_range": 0.4}  # so that tables alone guess nothing
PROMPTS = [[1, 2, 3] * 5, [7], [4, 9, 9, 4, 6]]


@pytest.fixture
def free_calls(monkeypatch):
    """No test may depend on the clock."""
    monkeypatch.setattr(draft_model._Worth, "pays", lambda self, doubt, rate: doubt > 0)


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_a_perfect_draft_is_nearly_always_accepted(free_calls, temperature):
    model, settings = tune(tiny_model(**VARIED)), Sampling(60, temperature)
    plain, tables, drafted = (
        Decoder(model, None, drafter).generate(PROMPTS[:1], settings)[0]
        for drafter in (None, Adaptive(8), DraftModel(model, 8))
    )
    assert drafted.ids == plain.ids
    assert drafted.steps < 22 and tables.steps > 50


@pytest.mark.parametrize(
    "layout, small, how",
    [
        ("standard", {}, {"batch_size": 2}),
        ("lckv", {"vocab_size": 12}, {}),
        ("cla", {"vocab_size": 600}, {"streaming": Streaming(2, 9)}),
        ("standard", LAYOUTS["yoco"] | {"max_position_embeddings": 20}, {}),
    ],
)
def test_any_draft_leaves_the_text_as_it_is(free_calls, layout, small, how):
    model, draft = (
        tune(tiny_model(**VARIED | LAYOUTS[layout])),
        tune(tiny_model(1, **VARIED | small)),
    )
    settings, drafter = Sampling(20, temperature=0.7), DraftModel(draft, 3)
    decoders = [Decoder(model, None, each, **how) for each in (None, drafter)]
    plain, drafted = (decoder.generate(PROMPTS, settings) for decoder in decoders)
    assert [each.ids for each in drafted] == [each.ids for each in plain]
    assert len(Stepper.of_draft_model(decoders[1]).lengths) == how.get("batch_size", 1)


def test_the_small_models_cache_follows_the_text_through_pauses_and_turns(monkeypatch):
    model, reference = tune(tiny_model(**VARIED)), tiny_model(**VARIED)
    predict, texts = draft_model._Follower.predict, []

    def checked(self, text, guesses, nodes):
        logits = predict(self, text, guesses, nodes)
        wanted = naive_logits(reference, text)[-1]
        torch.testing.assert_close(logits[0], wanted, atol=2e-3, rtol=0)
        texts.append(len(text))
        return logits

    calls = iter([True] * 5 + [False] * 3 + [True] * 3 + [False] * 14 + [True] * 999)
    monkeypatch.setattr(draft_model._Follower, "predict", checked)
    monkeypatch.setattr(draft_model._Worth, "pays", lambda *_: next(calls))
    decoder = Decoder(model, None, DraftModel(model, 3))
    (first,) = decoder.generate([[1, 2]], Sampling(32))
    decoder.generate([[1, 2, *first.ids[:9], 5, 5]], Sampling(4))
    assert max(b - a for a, b in itertools.pairwise(texts)) > draft_model.MAX_BEHIND


def test_a_call_is_made_only_where_it_is_worth_its_time():
    worth = draft_model._Worth()
    worth.record(seconds=0.01, doubt=1.0, gain=0.5)
    assert worth.pays(doubt=1.0, rate=20) and not worth.pays(doubt=0.1, rate=20)
    assert not worth.pays(doubt=1.0, rate=100)
    for _ in range(100):
        worth.record(seconds=0.01, doubt=1.0, gain=0.0)
    assert not worth.pays(doubt=1.0, rate=20)
    for _ in range(100):
        worth.age()
    assert worth.pays(doubt=1.0, rate=20)


def test_from_the_command_line(trained, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that sys.path is put back
    (tmp_path / "my_drafter.py").write_text(
        "from nanolook.drafters.draft import Drafter\nclass Mine(Drafter):\n    name = 'mine'\n"
    )
    found = []
    for flags, name in (
        (["--decode", "plain"], "[plain]"),
        (["--draft", str(trained)], "[auto, draft model]"),
        (["--drafter", "my_drafter:Mine"], "[mine]"),
        (["--drafter", "nanolook.examples.copy_drafter:CopyDrafter"], "[copy]"),
    ):
        generate.main(["--ckpt", str(trained), "--json", "--max-new-tokens", "20", *flags])
        out, err = capsys.readouterr()
        assert name in err
        found.append(json_lines(out)[0]["ids"])
    assert found == found[:1] * 4


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--drafter examples/copy_drafter.py:CopyDrafter", "use module:Class"),
        ("--drafter examples.copy_drafter", "use module:Class"),
        ("--drafter no_such_module:X", "No module named 'no_such_module'"),
        ("--drafter json:Missing", "no attribute 'Missing'"),
        ("--drafter json:JSONDecoder", "no subclass"),
        ("--drafter nanolook.drafters.draft_model:DraftModel", "give each argument a default"),
        ("--drafter a:B --W 3", "--drafter replaces --decode"),
        ("--drafter a:B --draft x", "--draft: only for --decode auto"),
        ("--tables x --decode plain", "--tables: only for --decode auto"),
        ("--draft ./absent", "--draft: "),
    ],
)
def test_a_mistake_is_named(trained, refusal, flags, cause):
    assert cause in refusal(generate, "--ckpt", trained, *flags.split())


def test_a_draft_with_another_tokenizer_is_refused(trained, refusal, tmp_path):
    other = shutil.copytree(trained, tmp_path / "other")
    train_tokenizer(iter(["some other words, and more of them"]), 300, other)
    line = refusal(generate, "--ckpt", trained, "--draft", other)
    assert f"{other} has another tokenizer than {trained}" in line


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_may_differ_in_added_tokens_and_padding(trained, tmp_path, capsys, temperature):
    added = {"few": {"<tool>": 400}, "many": {"<think>": 400, "</think>": 401}, "none": {}}
    for name, size in (("few", 401), ("many", 640), ("none", 400)):
        model = tiny_model(vocab_size=size, num_hidden_layers=1)
        save_checkpoint(tmp_path / name, model.config, model.state_dict(), load_tokenizer(trained))
        (tmp_path / name / "added_tokens.json").write_text(json.dumps(added[name]))

    def ids(name, *flags):
        line = f"--prompt a</think> --json --max-new-tokens 12 --temperature {temperature}".split()
        generate.main([f"--ckpt={tmp_path / name}", *line, *flags])
        return json_lines(capsys.readouterr().out)[0]["ids"]

    for name, draft in (("many", "none"), ("none", "many"), ("many", "few")):
        assert ids(name, f"--draft={tmp_path / draft}") == ids(name, "--decode=plain")


def test_recording_and_catching_up_do_not_count_as_drafting(monkeypatch):
    """On a clock that each of the two puts forward by an hour."""
    clock, hours, seen = time.perf_counter, [], []

    def slowly(function):
        return lambda *args, **how: hours.append(function) or function(*args, **how)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    monkeypatch.setattr(Replays, "_record", slowly(Replays._record))
    monkeypatch.setattr(Runner, "feed", slowly(Runner.feed))
    monkeypatch.setattr(Pacer, "should_pause", lambda self, batch: 2 < len(seen) < 17)
    record = Pacer.record
    monkeypatch.setattr(Pacer, "record", lambda *args: seen.append(args[1:3]) or record(*args))
    monkeypatch.setattr("nanolook.drafters.draft_model._Worth.pays", lambda *_: True)
    drafter = DraftModel(tune(tiny_model(1)))
    Decoder(tune(tiny_model()), None, drafter).generate([[1, 2, 3]], Sampling(60))
    assert sum(each.__name__ == "feed" for each in hours) == 3  # two prompts, and after the pause
    assert all(0 <= seconds < 600 for pair in seen for seconds in pair)
