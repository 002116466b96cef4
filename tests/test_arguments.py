"""Odd arguments and closed streams get one line, and no flag is dropped in silence."""

import importlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, command, contents, edit

from nanolook import eval as evaluate
from nanolook import generate, train
from nanolook.errors import command as as_command

HUGE = 10**23


@pytest.fixture(autouse=True)
def here(trained, tmp_path, monkeypatch):
    """`run` is cyclic, and `standard` is not."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1", tmp_path / "here"))
    os.symlink(trained, "standard")
    Path("p.jsonl").write_text('{"prompt": "a"}')


@pytest.mark.parametrize(
    "line, named",
    [
        (f"train config.yaml train.seed={HUGE}", "train.seed is"),
        (f"train config.yaml model.hidden_size={2**62}", "hidden_size is"),
        ("train config.yaml train.epochs=1e308", "epochs is"),
        ("train config.yaml data.train=~nobody-at-all/x train.out_dir=x", "no home folder"),
        ("""train config.yaml 'train.out_dir="a\\0"'""", "NUL"),
        ("train config.yaml train.out_dir=corpus.txt", "corpus.txt"),
        ("generate --ckpt ~nobody-at-all/x", "no home folder"),
        (f"generate --device cpu:{HUGE}", "not supported"),
        ("generate --prompts ~nobody-at-all/x", "no home folder"),
        ("generate --ckpt standard --tolerance 0.1", "--tolerance: only for cyclic"),
        ("generate --ckpt standard --sequential", "--sequential: only for cyclic"),
        ("generate --ckpt run --sequential --tolerance 0.1", "drop one"),
        ("generate --ckpt run --sequential --passes 2", "--passes: not with --sequential"),
        ("generate --ckpt standard --groups 4", "--groups: only for cyclic"),
        ("generate --ckpt run --groups 0", "groups is 0"),
        ("eval --ckpt standard --text corpus.txt --tolerance 0.1", "--tolerance: only for cyclic"),
        ("eval --ckpt standard --text corpus.txt --sequential", "--sequential: only for cyclic"),
        ("eval --ckpt run --text corpus.txt --limit 3", "--limit: only for --tasks"),
        ("eval --ckpt run --text corpus.txt --text-key body", "--documents"),
        ("eval --ckpt run --text corpus.txt --plot corpus.txt/a.png", "cannot write"),
        ("eval --ckpt run --tasks piqa --documents", "--documents: only for --text"),
        ("eval --ckpt run --tasks ''", "empty name"),
        ("bench throughput --memory inf", "memory is inf"),
        ("bench throughput --memory nan", "memory is nan"),
        ("bench throughput --config tiny --memory 1e7", "lower --memory"),
        ("bench throughput --memory 1 --batch-size 2", "drop one"),
        ("bench throughput --ckpt run --layouts standard", "drop one"),
        ("bench decode --ckpt standard --llama-server x", "needs --gguf"),
        ("bench throughput --llama-batched-bench x", "needs --gguf"),
        ("bench decode --ckpt standard --gguf p.jsonl --llama-server nowhere", "nowhere is not"),
        ("bench layouts --out .", "not a file"),
        ("bench decode --ckpt standard --only llama.cpp", "needs --gguf"),
        ("bench decode --ckpt standard --only transformers --batch-size 2", "only at batch 1"),
        ("bench decode --ckpt run --only transformers --prompts p.jsonl", "on a standard layout"),
        ("convert --ckpt run --out . --layer-types pizza-top-2", "in use"),
        ("convert --ckpt run --out x --layer-types pizza-top-2 --sliding-window 8", "nothing"),
    ],
)
def test_one_line_and_no_file_changed(refusal, line, named):
    script, *args = shlex.split(line)
    before = contents(".")
    assert named in refusal(importlib.import_module(f"nanolook.{script}"), *args)
    assert contents(".") == before


def test_a_flag_that_cannot_change_a_tasks_score_gets_a_note(capsys):
    evaluate.parse("--tasks piqa --max-blocks 2".split())
    assert "note: --max-blocks: no effect with --tasks" in capsys.readouterr().err


def test_passes_flags_work_only_where_there_are_passes(refusal, capsys):
    line = ["--ckpt", "run", "--max-new-tokens", "2"]
    for flags in (["--sequential"], ["--tolerance", "0.1"]):
        generate.main(line + flags)
        assert "2 tokens" in capsys.readouterr().err
    edit(Path("run/config.json"), use_sequential=True)
    assert "use_sequential" in refusal(generate, *line, "--tolerance", 0.1)


@pytest.mark.parametrize(
    "flags, note",
    [
        ("--top-k 5", "--top-k: no effect at --temperature 0"),
        ("--decode plain --W 5", "no effect with --decode plain"),
        ("--top-k 5 --temperature 1 --W 5", ""),
    ],
)
def test_a_flag_that_cannot_change_the_text_gets_a_note(capsys, flags, note):
    generate.parse(flags.split())
    printed = capsys.readouterr().err
    assert note in printed and bool(note) == bool(printed)


def test_closed_streams(refusal, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)  # as Python leaves a closed one
    assert "standard input" in refusal(generate, "--ckpt", "run", "--interactive")
    done = subprocess.run(
        command("train.py", "config.yaml"), stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1)
    )
    assert done.returncode == 1 and done.stderr.startswith(b"error: standard output is closed")


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
@pytest.mark.parametrize(
    "redirect, code, out, err",
    [("2>&-", 0, "text\n", ""), ("<&-", 0, "text\n", "note\n"), (">/dev/full", 1, "", "device\n")],
)
def test_streams_that_cannot_be_written(redirect, code, out, err):
    program = (
        "from nanolook.errors import *; command(lambda _: (notice('note'), print('text')))([])"
    )
    line = f"{shlex.join([sys.executable, '-c', program])} {redirect}"
    done = subprocess.run(line, shell=True, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, out) and done.stderr.endswith(err)
    assert "Exception" not in done.stderr


def test_a_bug_of_ours_is_not_passed_off_as_bad_input(monkeypatch):
    monkeypatch.setattr("nanolook.text.piece_tokenizer.re", None)
    with pytest.raises(AttributeError):
        generate.main(["--ckpt", "run"])
    with pytest.raises(KeyError):
        as_command(lambda _: {}["key"])([])


def test_a_run_of_very_many_steps_starts(monkeypatch, capsys):
    monkeypatch.setattr("nanolook.training.parallel.World.anyone", lambda *_: True)  # a signal
    with pytest.raises(SystemExit, match="143"):
        train.main(["config.yaml", f"train.steps={10**18}"])
    assert "saved step 5" in capsys.readouterr().err
