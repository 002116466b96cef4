"""Each field of each stored JSON file, dropped or retyped, gives the right result or one line."""

import copy
import json
import random
import shutil
from pathlib import Path

import pytest
import tokenizers
from helpers import ROOT, edit, logged
from safetensors.torch import load_file, save_file

from nanolook import generate, train
from nanolook.benchmarks.layouts import held_out
from nanolook.errors import command

DROP = object()
ODD = [None, True, 7, -1, 2.5, 10**23, float("nan"), "x", "", [], [[]], ["x"], {}, {"x": []}]
RETYPES = 1  # for each field; raise it to len(ODD) for a full search
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"


def fields(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (*path, key), value[key]
        yield from fields(value[key], (*path, key))


def changed(document, path, new):
    document = inner = copy.deepcopy(document)
    for key in path[:-1]:
        inner = inner[key]
    if new is DROP:
        del inner[path[-1]]
    else:
        inner[path[-1]] = new
    return document


def variants(document):
    rng = random.Random(0)
    for path, old in fields(document):
        others = [new for new in ODD if type(new) is not type(old) or new == 10**23]
        for new in [DROP, *rng.sample(others, min(RETYPES, len(others)))]:
            yield path, new, changed(document, path, new)


def check(file, action, means_something, lines=False):
    """`means_something` is true of a change that makes another valid file, with another result."""
    text, wanted, refusals = file.read_text(), action(), 0
    document = [json.loads(line) for line in text.splitlines()] if lines else json.loads(text)
    for path, new, variant in variants(document):
        file.write_text("".join(json.dumps(x) + "\n" for x in (variant if lines else [variant])))
        try:
            assert action() == wanted or means_something(path, new), (path, new)
        except SystemExit as stopped:
            assert file.name in stopped.code and "\n" not in stopped.code, (path, new)
            refusals += 1
        except Exception as error:
            error.add_note(f"with {path} as {new}")
            raise
    file.write_text(text)
    assert refusals


def takes_a_default(path, new):
    return new is DROP or not new


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1", tmp_path / "here"))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "name",
    "config.json generation_config.json tokenizer_config.json added_tokens.json tokenizer.json "
    "model.safetensors.index.json".split(),
)
def test_a_checkpoints_files(name, capsys):
    folder = Path("run/best")
    weights = load_file(folder / "model.safetensors")
    shards = {key: f"{i == 0}.safetensors" for i, key in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({k: w for k, w in weights.items() if shards[k] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    for file, content in {
        "model.safetensors.index.json": {"metadata": {"total_size": 1}, "weight_map": shards},
        "generation_config.json": {"eos_token_id": [298, 299], "temperature": 0.6},
        "added_tokens.json": {"<pad>": 297},
    }.items():
        (folder / file).write_text(json.dumps(content))
    edit(folder / "config.json", rope_scaling={"rope_type": "linear", "factor": 2.0})
    edit(
        folder / "tokenizer_config.json",
        add_bos_token=True,
        legacy=True,
        eos_token={"content": "</s>"},
        added_tokens_decoder={"296": {"content": "<turn>", "special": True}},
        chat_template=[{"name": "default", "template": TEMPLATE}],
    )
    if name == "tokenizer.json":
        made = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
        made.add_special_tokens(["<s>"])
        made.save(str(folder / name))

    def ids():
        flags = "--chat --prompt ab --max-new-tokens 2 --json --decode plain --kernels torch"
        generate.main(["--ckpt", str(folder), *flags.split()])
        return json.loads(capsys.readouterr().out)["ids"]

    def means_something(path, new):
        a_number = path[-1] in ("rms_norm_eps", "rope_theta", "factor") and isinstance(
            new, int | float
        )
        is_text = path[-1] == "eos_token" or path == ("chat_template",)
        return takes_a_default(path, new) or a_number or (is_text and new == "x")

    check(folder / name, ids, means_something)


@pytest.fixture
def resumed():
    """The losses of one more step of a run, which is then put back."""
    train.main(["config.yaml", "train.steps=5"])  # so that it has today's fields too

    def call():
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree("run", "copy")
        train.main(["config.yaml", "train.steps=6", "train.out_dir=copy", "train.eval_rows=0"])
        return logged(Path("copy"))[-1]

    return call


def test_progress_and_the_token_index(resumed):
    check(Path("run/state-5/progress.json"), resumed, lambda *_: False)
    shutil.rmtree("run/tokens/44b62f7a5653bf61")  # made from the corpus where it first stood
    check(*Path("run/tokens").glob("*/index.json"), resumed, lambda *_: False)


def test_metrics(resumed):
    file = Path("run/metrics.jsonl")
    file.write_text('{"step": 1, "lr": 0.1}\n')
    check(file, resumed, lambda *_: False, lines=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("reader", ["train", "bench"])
def test_the_record_of_a_run(reader, capsys):
    args = ["config.yaml", "train.out_dir=tuned", "train.init_from=run", "train.steps=1"]
    train.main(args)

    @command
    def read_rows(_):
        print(held_out(Path("tuned")).start)

    def result():
        train.main(args) if reader == "train" else read_rows([])
        printed = capsys.readouterr()
        return printed.out, "is finished" in printed.err

    if reader == "bench":  # it reads only these
        edit(
            Path("tuned/run.json"),
            base=None,
            model={},
            made=[],
            settings={"data": {"train": ["corpus.txt"], "block_size": 8}, "train": {}},
        )
    capsys.readouterr()
    check(Path("tuned/run.json"), result, lambda path, new: reader == "bench" and "data" in path)
