"""Log-probabilities, samples, prompts from other places, `nanolook.load`, and comparing runs."""

import io
import json
import shutil
import sys

import pytest
import torch
import transformers
from helpers import LAYOUTS, Oracle, json_lines, logged, naive_logits, tiny_model

import nanolook
from nanolook import eval as evaluate
from nanolook import generate
from nanolook.checkpoint import load_model, read_config
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.sampler import Sampler
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.errors import UserError
from nanolook.lookahead import Lookahead
from nanolook.text.chat import ChatTemplate
from nanolook.text.tokenizer import load_tokenizer

TURNS = [{"role": "user", "content": "def"}, {"role": "assistant", "content": "wrap"}] * 2


@pytest.fixture
def ask(trained, capsys):
    def call(*args):
        generate.main(["--ckpt", str(trained), "--max-new-tokens", "8", "--json", *map(str, args)])
        return json_lines(capsys.readouterr().out)

    return call


def ids_in(lines):
    return [line["ids"] for line in lines]


@pytest.mark.parametrize("layout", ["standard", "yoco", "lckv"])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_logprobs_are_the_models_and_equal_in_every_mode(layout, temperature):
    model, prompts = tune(tiny_model(use_sequential=True, **LAYOUTS[layout])), [[1, 2, 3], [4, 4]]
    settings = Sampling(16, temperature, repetition_penalty=1.3, logprobs=3)
    plain = Decoder(model).generate(prompts, settings)
    logits = naive_logits(tiny_model(**LAYOUTS[layout]), prompts[0] + plain[0].ids[:-1])
    logits = logits[2:].log_softmax(1)
    assert plain[0].logprobs == pytest.approx(logits[range(16), plain[0].ids].tolist(), abs=1e-4)
    assert [[i for i, _ in top] for top in plain[0].top_logprobs] == logits.topk(3)[1].tolist()
    wanted = [(done.logprobs, done.top_logprobs) for done in plain]
    oracle = Oracle(prompts[0] + plain[0].ids)
    for drafter in (Lookahead(), Adaptive(8), oracle):
        found = Decoder(model, drafter=drafter, batch_size=2).generate(prompts, settings)
        assert [(done.logprobs, done.top_logprobs) for done in found] == wanted
    tokens = list(Decoder(model, drafter=oracle).stream(prompts[0], settings))
    assert ([t.logprob for t in tokens], [t.top_logprobs for t in tokens]) == wanted[0]
    assert any(token.guessed for token in tokens)


def test_logprobs_in_json(ask, trained, refusal):
    (bare,), (own,), (top,) = ask(), ask("--logprobs"), ask("--logprobs", 2, "--W", 3)
    assert "logprobs" not in bare and "top_logprobs" not in own
    model = transformers.AutoModelForCausalLM.from_pretrained(trained)
    wanted = model(torch.tensor([[1, *own["ids"][:-1]]])).logits[0].log_softmax(1).topk(2)
    assert own["logprobs"] == top["logprobs"] == pytest.approx(wanted[0][:, 0].tolist(), abs=1e-4)
    assert [[each["id"] for each in step] for step in top["top_logprobs"]] == wanted[1].tolist()
    assert len(ask("--logprobs", 9999)[0]["top_logprobs"][0]) == 400
    assert "needs --json" in refusal(generate, "--logprobs")


@pytest.mark.parametrize("min_p", [0.02, 0.3, 1.0])
def test_min_p_is_transformers(min_p):
    logits = 3 * torch.randn(9, 50, generator=torch.Generator().manual_seed(0))
    ours = Sampler(Sampling(temperature=1.5, top_p=0.9, min_p=min_p), [1]).process(logits, [[]] * 9)
    theirs = transformers.TopPLogitsWarper(0.9)(None, logits / 1.5)
    theirs = transformers.MinPLogitsWarper(min_p)(None, theirs)
    torch.testing.assert_close(ours.softmax(1), theirs.softmax(1))


def test_samples_differ_and_do_not_depend_on_the_batch(ask, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "def", "id": "x"}\n{"ids": [1], "id": 0}\n')
    line = "--prompts", tmp_path / "a.jsonl", "--temperature", 1
    found = ask(*line, "--num-samples", 3)
    assert [(each["id"], each["sample"]) for each in found] == [
        (name, i) for name in ("x", 0) for i in range(3)
    ]
    assert len(set(map(str, ids_in(found)))) == 6 and ids_in(found[::3]) == ids_in(ask(*line))
    assert ids_in(ask(*line, "--num-samples", 3, "--batch-size", 4)) == ids_in(found)
    assert ids_in(ask(*line, "--min-p", 1)) == ids_in(ask(*line[:2]))


@pytest.mark.parametrize(
    "typed", [b"def\n\xc3\xa9", b"\xef\xbb\xbfdef\r\n\xc3\xa9\r\n"], ids=range(2)
)
def test_a_prompt_on_standard_input(ask, monkeypatch, typed):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
    found, wanted = (ask("--prompt", each, "--logprobs")[0] for each in ("-", "def\né"))
    assert found["logprobs"] == wanted["logprobs"]


@pytest.mark.parametrize("typed, named", [(b"", "is empty"), (b"\xe9", "not valid UTF-8")])
def test_bad_standard_input(monkeypatch, refusal, typed, named):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
    assert named in refusal(generate, "--prompt", "-")


def test_input_that_is_not_read_gets_a_note(monkeypatch, capsys, corpus):
    with open(corpus) as file:
        monkeypatch.setattr(sys, "stdin", file)
        for flags in ([], ["--prompt", "def"]):
            generate.parse(flags)
            assert ("without --prompt -" in capsys.readouterr().err) == (not flags)


def test_a_line_may_hold_messages(ask, trained, tmp_path):
    system = [{"role": "system", "content": "own"}]
    records = [{"messages": TURNS[:3], "id": ["a", 1]}, {"messages": system + TURNS[:1]}]
    encode = ChatTemplate(load_tokenizer(trained)).encode
    given = [{"role": "system", "content": "given"}]
    spelled = [{"ids": encode(turns)} for turns in (given + TURNS[:3], system + TURNS[:1])]
    found = []
    for each in (records, spelled):
        (tmp_path / "a.json").write_text(json.dumps(each))
        found.append(ask("--prompts", tmp_path / "a.json", "--logprobs", "--system", "given"))
    assert [line["logprobs"] for line in found[0]] == [line["logprobs"] for line in found[1]]
    assert found[0][0]["id"] == ["a", 1] and "id" not in found[0][1]


def test_three_lines_give_what_the_script_does(ask, trained):
    model = nanolook.load(str(trained))
    how = {"max_new_tokens": 8, "temperature": 1}
    assert model.generate("def", **how) == ask("--prompt=def", "--temperature=1")[0]["text"]
    wanted = ask("--prompt=def", "--temperature=1", "--chat")[0]["text"]
    assert model.chat("def", **how) == model.chat(TURNS[:1], **how) == wanted
    assert nanolook.load(trained, dtype=torch.float16, kernels="torch").model.dtype == torch.float16
    with pytest.raises(UserError, match="one prompt"):
        model.generate(["a", "b"])


def test_every_loader_takes_a_string(trained, monkeypatch):
    monkeypatch.setenv("HOME", str(trained.parent))
    assert read_config("~/run") == load_model("~/run").config == read_config(trained)
    assert load_tokenizer("~/run").path == load_tokenizer("~/run/tokenizer.model").path
    with pytest.raises(UserError, match="no such folder"):
        load_tokenizer("~/absent")


def test_runs_side_by_side(trained, tmp_path, capsys, refusal, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = tmp_path / "_a$x^$|b"
    other.mkdir()
    lines = [{"step": 1, "loss": 5}, {"step": 1, "val_loss": 4.0}, {"step": 2, "val_loss": 4.5}]
    text = "".join(json.dumps(each) + "\r\n" for each in lines)
    (other / "metrics.jsonl").write_text(text + '{"step": 3, "lo')
    shutil.copy(trained / "metrics.jsonl", "copied.jsonl")
    evaluate.main(["--runs", "copied.jsonl", other.name, "--json", "--plot", "a.svg"])
    first, second = json.loads(capsys.readouterr().out)
    assert (first["steps"], first["loss"]) == (30, logged(trained)[-1])
    assert second == {
        **{"run": other.name, "steps": 2, "loss": 5, "val_loss": 4.5},
        **{"best val_loss": 4.0, "best val_loss at": 1},
    }
    assert all(name in (tmp_path / "a.svg").read_text() for name in (other.name, "copied.jsonl"))
    evaluate.main(["--runs", str(trained), other.name])
    assert "| _a$x^$\\|b | 2 | 5 | 4.5 | 4 | 1 |  |" in capsys.readouterr().out
    assert "no such file" in refusal(evaluate, "--runs", tmp_path)
    assert "--limit: not for --runs" in refusal(evaluate, "--runs", trained, "--limit", 1)
