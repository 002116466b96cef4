"""generate.py as a user runs it."""

import csv
import io
import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import command, json_lines, run

import nanolook
from nanolook import generate
from nanolook.cli.terminal import Printer
from nanolook.decoding.generation import Completion, Token
from nanolook.drafters.draft import Drafter
from nanolook.errors import notice_once, require

LINES = '{"prompt": "def café(你好):", "note": 1}\n{"ids": [1, 300, 301]}\n'
C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture
def ask(trained, capsys):
    def call(*args):
        generate.main(["--ckpt", str(trained), "--max-new-tokens", "12", *map(str, args)])
        return capsys.readouterr()

    return call


def test_prompt_files_modes_and_batches_agree(ask, tmp_path):
    path, outputs = tmp_path / "my prompts.jsonl", []
    for text, flags, name in [
        (LINES, "--decode plain --kernels torch", "[plain]"),
        (
            "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
            "--W 2",
            "[lookahead W=2 N=4 G=5, kept window]",
        ),
        (LINES.strip(), "--batch-size 2", "[auto]"),
    ]:
        path.write_bytes(text.encode())
        printed = ask("--prompts", path, "--json", "--temperature", 1, *flags.split())
        lines = json_lines(printed.out)
        assert {"text", "ids", "steps", "prefill_s", "decode_s", "finish"} <= set(lines[0])
        assert all(word in printed.err for word in (name, "tokens/step", "tokens/s,", "cache"))
        outputs.append([(line["ids"], line["text"]) for line in lines])
    assert len(outputs[0]) == 2 and outputs[0] == outputs[1] == outputs[2]


def test_a_text_that_was_cut_off_says_so(ask):
    assert "the text ended at the token limit" in ask("--prompt", "a", "--ignore-eos").err
    two = ask("--prompt", "a", "--ignore-eos", "--num-samples", 2, "--temperature", 1)
    assert "2 of 2 texts ended at the token limit" in two.err
    whole = ask("--prompt", "a", "--ignore-eos").out
    assert "ended at" not in ask("--prompt", "a", "--ignore-eos", f"--stop={whole[2]}").err


def test_so_does_one_in_python(trained, capsys):
    nanolook.load(trained).generate("a", max_new_tokens=3, eos=())
    assert "ended at the token limit" in capsys.readouterr().err


def test_a_record_has_its_own_sampling_settings(ask, tmp_path):
    def texts(*flags):
        return [line["ids"] for line in json_lines(ask("--json", *flags).out)]

    stop = json_lines(ask("--prompt", "def", "--json").out)[0]["text"][-2:]
    cases = [
        ({}, []),
        ({"max_tokens": 3}, ["--max-new-tokens", 3]),
        ({"Max New Tokens": 4}, ["--max-new-tokens", 4]),
        ({"stop": stop}, ["--stop", stop]),
        (
            {"temperature": 2, "seed": 5, "top_k": 9},
            ["--temperature", 2, "--seed", 5, "--top-k", 9],
        ),
        ({"temperature": 2, "n": 2}, ["--temperature", 2, "--num-samples", 2]),
        ({"repetition_penalty": 9.5, "top_p": None}, ["--repetition-penalty", 9.5]),
    ]
    wanted = [ids for _, flags in cases for ids in texts("--prompt", "def", *flags)]
    assert len(set(map(tuple, wanted))) == len(wanted)
    records = [{"prompt": "def"} | own for own, _ in cases]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    with (tmp_path / "p.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, [*{key: None for record in records for key in record}])
        table.writeheader()
        table.writerows(each | {"stop": [stop]} if "stop" in each else each for each in records)
    for name in ("p.jsonl", "p.csv"):
        assert texts("--prompts", tmp_path / name, "--batch-size", 3) == wanted


def test_a_records_logprobs_as_openai_and_as_our_output_spell_them(ask, tmp_path):
    records = [{"ids": [1], "logprobs": value} for value in (True, False, [-0.5], 2)]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    lines = json_lines(ask("--prompts", tmp_path / "p.jsonl", "--json").out)
    assert [sum("logprobs" in key for key in line) for line in lines] == [1, 0, 0, 2]


def test_a_prompt_that_fails_leaves_the_others_their_answers(
    trained, tmp_path, capsys, monkeypatch
):
    def start(self, text):
        require(len(text) != 3, "planted")

    monkeypatch.setattr(Drafter, "start", start)
    (tmp_path / "p.jsonl").write_text('{"ids": [1, 5]}\n{"ids": [1]}\n{"ids": [1, 6, 7]}')
    flags = "--decode plain --json --max-new-tokens 4 --ignore-eos --batch-size 2".split()
    with pytest.raises(SystemExit, match="error: planted"):
        generate.main(["--ckpt", str(trained), "--prompts", str(tmp_path / "p.jsonl"), *flags])
    out, err = capsys.readouterr()
    ends = [(line["finish"], line.get("error")) for line in json_lines(out)]
    assert ends == [("error", "planted"), ("length", None), ("length", None)]
    assert "line 1 failed: planted" in err


def test_any_locale(ask, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "modèle")
    args = ["--prompt", "café 你好", "--max-new-tokens", 12]
    assert run("generate.py", "--ckpt", folder, *args, env=C_LOCALE).stdout == ask(*args).out


def test_no_checkpoint_means_the_newest_run(ask, trained, tmp_path, monkeypatch, capsys):
    shutil.copytree(trained, tmp_path / "out/run")
    monkeypatch.chdir(tmp_path)
    generate.main(["--ckpt", "--max-new-tokens", "12"])
    assert capsys.readouterr().out == ask().out


def test_a_picture_of_one_step(ask):
    assert "  2      0     1" in ask("--W", 2, "--N", 3, "--show-step", 1).err


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--W -1", "W is -1"),
        ("--N 1", "N is 1"),
        ("--W 900 --N 9", "limit of 1,024"),
        ("--temperature -1", "temperature"),
        ("--top-p 2", "top_p"),
        ("--sink 4", "--window"),
        ("--batch-size 0", "batch size"),
        ("--kernels fast", "unknown"),
        ("--approximate 1", "cyclic"),
        ("--device cuda:99", "GPUs"),
        ("--ckpt /no/such/folder", "no such folder"),
        ("--prompts nothing.jsonl", "no such file"),
        ("--max-new-tokens ten", "invalid int"),
    ],
)
def test_a_mistake_in_the_flags(trained, refusal, flags, named):
    assert named in refusal(generate, "--ckpt", trained, *flags.split())


@pytest.mark.parametrize(
    "content, named",
    [
        (b'{"prompt": "a"}\n{"ids": [400]}', "line 2: token id 400 is out of range"),
        (b'{"ids": [-1]}', "token id -1"),
        (b'{"text": "a"}', 'line 1: needs "prompt"'),
        (b'\n{"prompt": "caf\xe9"}', "line 2: not valid UTF-8"),
        (b"a plain line", "line 1: not valid JSON"),
        (b"\n", "holds no prompt"),
        (b'{"prompt": "a", "max_tokens": "many"}', "line 1: max_tokens is 'many'"),
        (b'{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "two values"),
        (b'{"prompt": "a", "top_p": 2}', "line 1: top_p is 2"),
        (b'{"prompt": "a", "num_samples": 0}', "num_samples is 0"),
        (b'{"prompt": "a", "logprobs": 1}', "needs --json"),
        (b'{"prompt": "a", "presence_penalty": 0.5}', "not implemented"),
    ],
)
def test_a_mistake_in_the_prompts(trained, refusal, tmp_path, content, named):
    (tmp_path / "p.jsonl").write_bytes(content)
    assert named in refusal(generate, "--ckpt", trained, "--prompts", tmp_path / "p.jsonl")


def test_a_cache_that_cannot_fit(trained, refusal, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 10**13}
    (folder / "config.json").write_text(json.dumps(config))
    assert "KV cache needs" in refusal(generate, "--ckpt", folder, "--max-new-tokens", 10**12)


@pytest.mark.parametrize("script", ["train", "generate", "eval", "bench", "convert"])
def test_help_does_not_wait_for_torch(script):
    done = run(f"{script}.py", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout.startswith("usage:") and "argparse" in done.stderr
    assert "torch" not in done.stderr


def endless(trained, *flags, **how):
    flags = "--window", 16, "--ignore-eos", "--temperature", 1, *flags
    line = command("generate.py", "--ckpt", trained, "--max-new-tokens", 10**6, *flags)
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **how)


def test_a_closed_pipe_ends_quietly(trained):
    with endless(trained) as process:
        process.stdout.read(5)
        process.stdout.close()
        assert process.wait() == 141
        assert len(process.stderr.readlines()) == 1  # the layout


def test_ctrl_c_stops_the_answer_and_not_the_chat(trained):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's child ignores it
    with endless(trained, "--interactive", stdin=subprocess.PIPE, bufsize=0) as process:
        for _ in range(2):
            process.stdin.write(b"hello\n")
            assert process.stdout.read(5)
            process.send_signal(signal.SIGINT)
            assert b"[stopped]\n" in iter(process.stderr.readline, b"")
            os.set_blocking(process.stdout.fileno(), False)
            process.stdout.read()
            os.set_blocking(process.stdout.fileno(), True)
        process.stdin.close()
        assert process.wait() == 0


def test_chat_is_the_same_with_lookahead_off(ask, monkeypatch):
    answers = []
    for mode in ("plain", "lookahead"):
        notice_once.cache_clear()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"one\n\ntwo\n"), "utf-8"))
        printed = ask("--interactive", "--json", "--temperature", 1, "--decode", mode)
        answers.append([line["ids"] for line in json_lines(printed.out)])
        assert "no chat template" in printed.err
    assert len(answers[0]) == 2 and answers[0] == answers[1]


def test_a_chat_line_that_is_not_utf_8_is_refused_and_the_chat_goes_on(ask, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\none\n"), "utf-8"))
    printed = ask("--interactive", "--json")
    assert "not valid UTF-8" in printed.err and len(json_lines(printed.out)) == 1


def test_a_terminal_gets_our_colour_and_none_of_the_models_controls(monkeypatch):
    reader, writer = pty.openpty()
    with open(writer, "w", encoding="utf-8") as terminal, open(reader, "rb", 0) as screen:
        monkeypatch.delenv("NO_COLOR", raising=False)
        monkeypatch.setattr(sys, "stdout", terminal)
        printer = Printer(False, False, [""])
        for event in (Token(0, 1, "\x1b[2J\x9b\r", False), Token(0, 2, "yes", True), Completion(0)):
            printer.show(event)
        assert screen.readline() == b"\\x1b[2J\\x9b\\x0d\x1b[32myes\x1b[0m\r\n"
