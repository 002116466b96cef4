"""The record of each step, and the page that `--trace` makes of it."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import Oracle, json_lines, tiny_model
from internals import Stepper

import nanolook
from nanolook import generate
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling, Token
from nanolook.lookahead import Lookahead
from nanolook.tracing import page
from nanolook.tracing.page import TracePage

HOSTILE = "</script><img src=x onerror=alert(1)><!--<script>$data ${js} &lt; \x1b[2J \u202e\0 你好"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


class Page(HTMLParser):
    """The tags of a page, and the text of each element that has an id."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.open = [], {}, []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.open += [dict(attrs).get("id")] * (tag not in ("meta", "input"))

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, data):
        for name in self.open:
            self.texts[name] = self.texts.get(name, "") + data


def data_of(path):
    return json.loads(Page(path.read_text(encoding="utf-8")).texts["data"])


def traced(decoder, prompts, settings, path):
    trace = TracePage(decoder)
    decoder.on_step = trace.add
    events = list(decoder.run(prompts, settings))
    trace.save(path)
    return events, data_of(path)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_pages_data_is_the_decoders(tmp_path, recompute):
    model, masks, prompts = tiny_model(), [], [[1, 2, 3, 1], [4]]
    decoder = Decoder(model, None, Lookahead(3, 3, 2, recompute_window=recompute))
    model.model.layers[0].register_forward_pre_hook(
        lambda block, args: masks.append(args[1].mask(block.role).visible[0].tolist())
    )
    calls = []
    Stepper.of(decoder).watch_steps(lambda _, tree, out: calls.append((tree, masks[-1], out)))
    events, data = traced(decoder, prompts, Sampling(25), tmp_path / "page.html")

    calls = iter(calls)
    for index, (prompt, text) in enumerate(zip(prompts, data["texts"], strict=True)):
        *tokens, done = [event for event in events if event.index == index]
        assert text["prompt"].split() == [str(i) for i in prompt]
        assert "".join(text["output"]).split() == [str(i) for i in done.ids]
        assert [step["number"] for step in text["steps"]] == list(range(1, done.steps + 1))
        assert [i for step in text["steps"] for i in step["emitted"]] == done.ids[1:]
        guessed = [n != step["path"][-1] for step in text["steps"] for n in step["path"]]
        assert guessed == [token.guessed for token in tokens[1:]] and any(guessed)
        for step, (tree, visible, logits) in zip(text["steps"], calls, strict=False):
            assert (step["tokens"], step["parents"]) == (tree.tokens, tree.parents)
            assert [step["tokens"][node] for node in step["path"][1:]] == step["emitted"][:-1]
            spans = list(zip(step["enter"], step["leave"], strict=True))
            queries = [n for n, kind in enumerate(step["kinds"]) if kind != "kept"]
            for node, row in zip(queries, visible, strict=True):
                sees = [enter <= step["enter"][node] < leave for enter, leave in spans]
                wanted = [True] * (step["length"] - 1) + sees
                assert row == wanted + [False] * (len(row) - len(wanted))
            window = step["lookahead"]
            best = [int(logits[tree.wanted.index(node)].argmax()) for node in window["nodes"][-1]]
            assert window["predicted"] == best
            for nodes, level in zip(window["nodes"], window["window"], strict=True):
                assert [tree.tokens[node] for node in nodes] == level[: len(nodes)]
            columns = [list(each) for each in zip(*window["window"], best, strict=False)]
            assert window["ngrams"] in (columns, columns[not recompute :])


def test_the_records_pool_follows_from_its_ngrams_and_evictions():
    decoder, steps = Decoder(tiny_model(), None, Lookahead(3, 3, 1, 2, seed_pool=False)), []
    decoder.on_step = steps.append
    decoder.generate([[1, 2, 3]], Sampling(40))
    pool = []  # oldest first
    for step in steps:
        details, current = step.details, step.ids[-1]
        tails = [ngram[1:] for ngram in pool if ngram[0] == current]
        assert list(details.entries) == tails
        evicted = []
        for ngram in details.ngrams:
            pool = [*(each for each in pool if each != ngram), ngram]
            extra = [each for each in pool if each[0] == ngram[0]][:-2]
            pool = [each for each in pool if each not in extra]
            evicted += extra
        assert details.evicted == evicted
    assert any(step.details.evicted for step in steps)


def test_records_have_their_requests_index_with_any_drafter(tmp_path):
    decoder, steps = Decoder(tiny_model(), None, Oracle(range(12)), batch_size=2), []
    decoder.on_step = steps.append
    decoder.add([1], Sampling(0))
    index = decoder.add([5, 6], Sampling(6))
    events = [event for _ in range(9) for event in decoder.step() if event.index == index]
    assert isinstance(events[-1], Completion)
    assert {(step.index, step.details) for step in steps} == {(index, None)}
    ids = [event.id for event in events if isinstance(event, Token)]
    assert steps[-1].ids + steps[-1].emitted == [5, 6, *ids]
    _, data = traced(decoder, [[1], [2], [3]], Sampling(6), tmp_path / "page.html")
    assert [text["prompt"] for text in data["texts"]] == ["1 ", "2 ", "3 "]
    assert data["texts"][0]["steps"][0]["lookahead"] is None


@pytest.fixture
def hostile_page(trained, tmp_path):
    """Its tokenizer splits the prompt's last characters into bytes."""
    loaded, path = nanolook.load(trained), tmp_path / "page.html"
    drafter = Lookahead(W=30, N=3)
    drafter.name = HOSTILE
    decoder = Decoder(loaded.model, loaded.tokenizer, drafter)
    events, data = traced(decoder, [HOSTILE], Sampling(12, temperature=9, eos=()), path)
    return path, data, events[-1]


def test_a_hostile_prompt_stays_text(hostile_page, tmp_path):
    path, data, done = hostile_page
    (text,) = data["texts"]
    assert text["prompt"].endswith(HOSTILE) and data["drafter"] == HOSTILE
    assert "".join(text["output"]) == done.text
    assert "\ufffd" in data["labels"].values()
    source = path.read_text(encoding="utf-8")
    traced(Decoder(tiny_model()), [[1]], Sampling(2), tmp_path / "tame.html")
    assert Page(source).tags == Page((tmp_path / "tame.html").read_text(encoding="utf-8")).tags
    assert source.replace("\n", "").isprintable()
    assert not re.search(r"https?:|innerHTML|url\(", source)


@pytest.mark.skipif(not BROWSER, reason="it needs Chromium")
def test_a_browser_shows_it_as_text(hostile_page, tmp_path):
    path, data, _ = hostile_page
    flags = f"--headless --no-sandbox --disable-gpu --user-data-dir={tmp_path} --dump-dom".split()
    done = subprocess.run([BROWSER, *flags, path.as_uri()], capture_output=True, timeout=120)
    shown = Page(done.stdout.decode())
    escaped = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e").replace("\0", r"\x00")
    assert escaped in shown.texts["text"] and shown.texts["drafter"] == escaped
    assert "img" not in shown.tags and shown.tags.count("script") == 2
    assert shown.tags.count("g") == len(data["texts"][0]["steps"][0]["tokens"])  # the mask's rows
    assert "\ufffd#" in shown.texts["window"]


def test_a_long_run_makes_a_bounded_page(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_BYTES", 8000)
    monkeypatch.setattr(page, "MAX_PROMPT", 3)
    decoder = Decoder(tiny_model(), None, Lookahead(), batch_size=2)
    events, data = traced(decoder, [[1, 2, 3, 4, 5]] * 3, Sampling(30), tmp_path / "page.html")
    steps = sum(event.steps for event in events if isinstance(event, Completion))
    shown = sum(len(text["steps"]) for text in data["texts"])
    assert 0 < shown == steps - data["leftOut"] < steps
    assert 6000 < len(json.dumps(data, separators=(",", ":"))) <= 8000
    assert (data["texts"][0]["promptLeftOut"], data["texts"][0]["prompt"]) == (2, "3 4 5 ")


def test_the_flag_replaces_a_file_whole_or_not_at_all(trained, tmp_path, monkeypatch, capsys):
    path = tmp_path / "page.html"
    path.write_text("old")
    args = ["--ckpt", str(trained), "--json", "--ignore-eos", "--trace", str(path)]
    generate.main([*args, "--max-new-tokens", "1"])
    assert "was not written" in capsys.readouterr().err

    def fill_the_disk(self, text, encoding):
        self.write_bytes(text[:99].encode())
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space"):
        patch.setattr(Path, "write_text", fill_the_disk)
        generate.main([*args, "--max-new-tokens", "3"])
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]

    generate.main([*args, "--max-new-tokens", "9"])
    answer = json_lines(capsys.readouterr().out)[-1]
    assert len(data_of(path)["texts"][0]["steps"]) == answer["steps"]


def test_the_flag_does_not_replace_another_kind_of_file(refusal, tmp_path):
    link, tables = tmp_path / "link.html", tmp_path / "tables.html"
    link.symlink_to("prompts.jsonl")
    assert "must end in .html" in refusal(generate, "--trace", link)
    (tmp_path / "here").symlink_to(".")
    flags = "--tables", tables, "--trace", tmp_path / "here" / tables.name
    assert "names that file too" in refusal(generate, *flags)
