"""A name stays text in tables, plots and messages, whatever characters it holds."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nanolook import convert
from nanolook import eval as evaluate
from nanolook.benchmarks.report import Result, markdown, plot

matplotlib = pytest.importorskip("matplotlib")

# Each name, and how it is shown.
NAMES = {
    "_first": "_first",
    r"a$\x^$ b\$": r"a$\x^$ b\$",
    "\x1b[2J\x9b\r\n\t": r"\x1b[2J\x9b\x0d\x0a\x09",
    "a|b\\|é": "a|b\\|é",
    "not UTF-8 \udcff\u202e": r"not UTF-8 \udcff\u202e",
    "long" * 40: "long" * 40,
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")  # it keeps text as text


def drawn():
    return set(ElementTree.parse("plot.svg").getroot().itertext())


def assert_is_a_table(text, rows):
    lines = [re.sub(r"\\.", "", line) for line in text.strip().split("\n")]
    assert len(lines) == 2 + rows and len({line.count("|") for line in lines}) == 1
    assert all(map(str.isprintable, lines))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("x_axis", [None, "x"])
def test_in_a_benchmarks_report(x_axis):
    tables = {"": [{"name": name, "x": 1, "y": 2.0, name: 3} for name in NAMES]}
    plot(Path("plot.svg"), Result(tables, ["y"], x_axis))
    assert drawn() >= set(NAMES.values())
    assert_is_a_table(markdown("", tables), len(NAMES))


def test_in_a_comparison_of_runs(capsys):
    for name in NAMES:
        Path(name).write_text(json.dumps({"step": 1, "loss": 2.0, "$_$loss": 1.0}) + "\n")
    evaluate.main(["--runs", *NAMES, "--plot", "plot.svg"])
    assert drawn() >= {*NAMES.values(), "$_$loss"}
    assert_is_a_table(capsys.readouterr().out, len(NAMES))


def test_in_messages(refusal, trained, capsys):
    name = "a\x1b[2J\nb"
    shown = r"a\x1b[2J\x0ab"
    assert f"{shown}: no such file" in refusal(evaluate, "--text", name)
    assert shown in refusal(evaluate, "--text", "x", name)
    convert.main(["--ckpt", str(trained), "--format", "lckv", "--out", name])
    assert f"checkpoint in {shown}\n" in capsys.readouterr().err
