"""Conversations in runs and prompts: their lengths, their holdout and their variables."""

import hashlib
import io
import json
import sys
from pathlib import Path

import pytest
import transformers
from helpers import json_lines, logged, tiny_model
from published import SIZE, added, tokenizer_in

import nanolook
from nanolook import generate, train
from nanolook.checkpoint import save_checkpoint
from nanolook.config import DataConfig
from nanolook.text.tokenizer import load_tokenizer
from nanolook.training import chat_sequences, data
from nanolook.training.splits import load_splits

CONTEXT = 512
TURNS = "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
OPEN = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
TEMPLATE = "{{ 'steam' if enable_thinking is false else '' }}" + TURNS + OPEN
NO_THOUGHTS = {"enable_thinking": False}


def with_template(template):
    marks = added(*({"content": text, "special": True} for text in ("<|go|>", "<|end|>")))
    how = {"added_tokens_decoder": marks, "chat_template": template, "legacy": False}
    return load_tokenizer(tokenizer_in(Path("start"), **how))


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model(vocab_size=SIZE + 2, num_hidden_layers=1, max_position_embeddings=CONTEXT)
    save_checkpoint("start", model.config, model.state_dict())
    Path("a.yaml").write_text("train: {init_from: start, steps: 1, batch_size: 4, eval_rows: 0}")
    return with_template(TEMPLATE)


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def store(*records):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))


def tune(*overrides, out="run"):
    train.main(["a.yaml", "data.train=a.jsonl", f"train.out_dir={out}", *overrides])
    return logged(Path(out))


def ids_of(messages, **how):
    reference = transformers.AutoTokenizer.from_pretrained("start")
    return reference.apply_chat_template(messages, **how)["input_ids"]


def test_conversations_are_whole_up_to_the_context(capsys, monkeypatch):
    talks = [chat("the", "tea " * 300), chat("the", "tea " * 600), chat("the " * 600, "tea")]
    store(*({"messages": each} for each in talks))
    whole = len(ids_of(talks[0]))
    assert 256 < whole < CONTEXT
    wanted = tune(f"data.block_size={CONTEXT}", out="at once")
    capsys.readouterr()

    shapes = []
    batch = chat_sequences.ChatSplit.batch
    monkeypatch.setattr(chat_sequences, "_BATCH_TOKENS", 1)
    monkeypatch.setattr(
        chat_sequences.ChatSplit, "batch", lambda *args: shapes.append(len(args[1])) or batch(*args)
    )
    assert tune() == pytest.approx(wanted, rel=1e-5) and shapes == [2, 2]
    printed = capsys.readouterr().err
    assert f"{whole + CONTEXT + 1} training tokens" in printed
    assert "the model's context (512) cuts off the end of 2, and 1 of those are left out" in printed


def test_plain_text_keeps_its_own_default(tokenizer):
    text = {"text": "tea " * 600}
    for records in ([text], [{"messages": chat("the", "tea")}, text]):
        store(*records)
        config = DataConfig(("a.jsonl",), holdout=0)
        split, _ = load_splits(config, tokenizer, Path("cache"), context=CONTEXT)
        assert split.batch(range(len(split)), "cpu")[0].shape[1] == 256


@pytest.mark.parametrize("holdout, held", [(0.01, 3), (0.5, 6), (0.99, 6)])
def test_the_holdout_takes_whole_conversations(holdout, held):
    rewrites = TURNS.replace("{{ m.content }}", "{{ m.content if loop.revindex < 3 else '' }}")
    store(*({"messages": chat(*[word] * 6)} for word in ("tea", "the", "warm")))
    config = DataConfig(("a.jsonl",), holdout=holdout)
    splits = load_splits(config, with_template(rewrites + OPEN), Path("cache"))
    assert [len(each) for each in splits] == [9 - held, held]


def test_fine_tuning_needs_data_of_its_own(refusal, monkeypatch):
    assert "needs data.train" in refusal(train, "a.yaml") and not Path("out/a").exists()
    Path("library.py").write_text("tea " * 300)
    monkeypatch.setattr(data, "standard_library", lambda: [Path("library.py")])
    train.main(["a.yaml", "data.train=python-stdlib"])
    record = json.loads(Path("out/a/run.json").read_text())
    record["settings"]["data"] |= {"train": [], "block_size": 256}  # as the last release stored it
    Path("out/a/run.json").write_text(json.dumps(record))
    train.main(["a.yaml"])
    train.main(["a.yaml", "train.steps=2"])


def test_only_a_saved_run_keeps_the_tokens_and_the_length_of_the_last_release(tokenizer, capsys):
    store({"messages": chat("the", "tea " * 300)})
    tune("data.cache_dir=cache", "data.block_size=256")
    file = Path("a.jsonl").resolve()
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns)]
    inputs = [tokenizer.fingerprint, tokenizer.bos_id, tokenizer.eos_id, "text", stamps]
    inputs += [*tokenizer.rules, TEMPLATE, TEMPLATE, tokenizer.spelling("pad"), tokenizer.marking]
    (index,) = Path("cache").glob("*/index.json")
    index.parent.rename(Path("cache", hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]))

    capsys.readouterr()
    tune("data.cache_dir=cache")
    assert "257 training tokens" in capsys.readouterr().err and not index.exists()
    tune("data.cache_dir=cache", out="new")
    assert index.exists()


def test_variables_reach_the_template_in_training(tokenizer):
    talk = chat("the", "tea")
    store({"messages": talk}, {"messages": talk, "chat_template_kwargs": {"enable_thinking": True}})
    for variables in (None, NO_THOUGHTS):
        config = DataConfig(("a.jsonl",), holdout=0, chat_template_kwargs=variables)
        tokens = load_splits(config, tokenizer, Path("cache"))[0].tokens
        assert tokens.read(0, len(tokens)).tolist() == ids_of(talk, **variables or {}) + ids_of(
            talk
        )


@pytest.fixture
def ask(capsys):
    def call(*args):
        generate.main(["--ckpt=start", "--max-new-tokens=4", "--json", "--logprobs", *args])
        return json_lines(capsys.readouterr().out)

    return call


def answer_to(ask, messages, **variables):
    """From the prompt that transformers makes."""
    store({"ids": ids_of(messages, add_generation_prompt=True, **variables)})
    return ask("--prompts=a.jsonl")[0]


def test_variables_reach_the_template_in_generating(ask, monkeypatch):
    wanted = answer_to(ask, chat("the"), **NO_THOUGHTS)
    assert wanted["text"] != answer_to(ask, chat("the"))["text"]
    flag = f"--chat-template-kwargs={json.dumps(NO_THOUGHTS)}"
    store({"prompt": "the", "chat_template_kwargs": NO_THOUGHTS})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the\n")))
    for args in (["--prompts=a.jsonl"], [flag, "--prompt=the"], [flag, "--interactive"]):
        assert ask(*args)[0]["logprobs"] == pytest.approx(wanted["logprobs"])
    model = nanolook.load("start")
    turns = [{"from": "human", "value": "the"}]
    assert model.chat(turns, chat_template_kwargs=NO_THOUGHTS, max_new_tokens=4) == wanted["text"]


def test_each_of_a_records_turns_follows_the_answer_before(ask):
    store({"question_id": 7, "turns": ["the", "tea"]}, {"question_id": 8, "turns": ["warm"]})
    first, _, second = found = ask("--prompts=a.jsonl")
    assert [(each["id"], each.get("turn")) for each in found] == [(7, 1), (8, None), (7, 2)]
    wanted = answer_to(ask, chat("the", first["text"], "tea"))
    assert second["logprobs"] == pytest.approx(wanted["logprobs"])
