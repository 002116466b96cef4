"""`--tables FILE`."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import contents, json_lines, tiny_model
from internals import use_up_credit

from nanolook import generate
from nanolook.cli import answers
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.drafters import evidence, tables_file
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.tables_file import load_tables, save_tables
from nanolook.errors import UserError
from nanolook.kernels import tables

VOCABULARY = {"name": "tiny", "fingerprint": "2000"}
STORED = Path(__file__).parent / "tables-1.safetensors"  # by format version 1, of the text below
TEXT = [5, 6, 7, 8]


def steps(learned, prompt=(1, 2, 3)):
    model = tune(tiny_model(vocab_size=2000, initializer_range=0.5))  # its text does not loop
    decoder = Decoder(model, None, Adaptive(8, evidence=learned))
    return decoder.generate([prompt], Sampling(30))[0].steps


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(STORED, tmp_path / "my.tables"))


def test_what_was_saved_serves_the_next_run(tmp_path):
    path = tmp_path / "new" / "my.tables"
    first = load_tables(path, VOCABULARY)
    cold = steps(first)
    save_tables(path, first, VOCABULARY)
    again = load_tables(path, VOCABULARY)
    assert (again.weights == first.weights).all() and (
        again.weights != evidence.Evidence().weights
    ).any()
    assert not again.tables.keys[:, tables.KEPT_WAYS :].any()
    assert steps(again) == steps(first) < cold / 2


@pytest.mark.parametrize("buckets", [evidence.BUCKETS, 5])
def test_version_1_opens_at_any_size_and_with_sources_in_any_order(monkeypatch, buckets):
    monkeypatch.setattr(evidence, "BUCKETS", buckets)
    monkeypatch.setattr(evidence, "SOURCES", dict(reversed(evidence.SOURCES.items())))
    drafter = Adaptive(4, evidence=load_tables(STORED, VOCABULARY))
    drafter.start(TEXT[:1])
    (tree,) = drafter.propose_batch([drafter], [TEXT[:1]], [9])
    assert tree.tokens == TEXT and tree.depths == [0, 1, 2, 3]
    weights = drafter.evidence.weights[0, :, 0, 0]
    assert weights[drafter.evidence.sources.index(evidence.Source(tables.TEXT, 1))] == 0.125


def test_damage_is_refused_or_harmless(file):
    whole, draw = file.read_bytes(), random.Random(0)
    wanted = load_tables(file, VOCABULARY)
    damaged = [whole[:size] for size in (0, 7, 100, len(whole) - 1)] + [whole + b"\n", b"text"]
    for place in draw.sample(range(len(whole)), 150):
        damaged.append(
            whole[:place] + bytes([whole[place] ^ 1 << draw.randrange(8)]) + whole[place + 1 :]
        )
    for content in damaged:
        file.write_bytes(content)
        try:
            found = load_tables(file, VOCABULARY)
        except UserError as error:
            assert str(file) in str(error)
        else:  # only the tokenizer's name may differ
            assert found.tables.clock == wanted.tables.clock
            assert (found.tables.probs == wanted.tables.probs).all()


@pytest.mark.parametrize(
    "name, change",
    [
        ("shares", lambda x: x * np.nan),
        ("tokens", lambda x: x[:, :3].copy()),
        ("keys", lambda x: x.astype(np.float64)),
        ("counts", lambda x: x * 0),
        ("weights", lambda x: x[1:]),
    ],
)
def test_wrong_arrays_under_a_right_checksum(file, name, change):
    metadata = safetensors.safe_open(file, "numpy").metadata()
    arrays = safetensors.numpy.load(file.read_bytes())
    arrays[name] = change(arrays[name])
    header = json.loads(metadata["header"]) | {"sha256": tables_file._checksum(arrays)}
    file.write_bytes(safetensors.numpy.save(arrays, metadata | {"header": json.dumps(header)}))
    with pytest.raises(UserError, match=f"its {name} are wrong"):
        load_tables(file, VOCABULARY)


def test_a_file_that_is_refused_is_left_as_it_is(trained, file, refusal, monkeypatch):
    def refused(path):
        before = contents(path.parent)
        line = refusal(generate, "--ckpt", trained, "--tables", path)
        assert contents(path.parent) == before
        return line

    assert f"made for the tokenizer of 'tiny', and '{trained}' has another" in refused(file)
    assert "holds no tables" in refused(trained / "model.safetensors")
    monkeypatch.setattr(tables_file, "VERSION", 0)
    assert "format version '1'" in refused(file)
    file.write_bytes(file.read_bytes()[:-9])
    assert "damaged" in refused(file)
    monkeypatch.setattr(tables_file, "MAX_BYTES", 100)
    assert "too large" in refused(file)


def test_use_warms_it_and_nothing_is_stored_unasked(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        generate.main(["--ckpt", str(trained), "--json", "--max-new-tokens", "30", *flags])
        (done,) = json_lines(capsys.readouterr().out)
        return done["ids"], done["steps"]

    ids, cold = run("--rows", "6")
    assert not contents(tmp_path)
    Path("link").symlink_to("my.tables")
    assert run("--tables", "link")[0] == run("--tables", "link", "--max-new-tokens", "0")[0] + ids
    again, warm = run("--tables", "my.tables", "--rows", "6")
    assert again == ids and warm < cold
    assert Path("link").is_symlink() and len(contents(tmp_path)) == 2


def test_it_is_saved_after_ctrl_c(trained, tmp_path, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(answers, "answer", interrupted)
    with pytest.raises(SystemExit):
        generate.main(["--ckpt", str(trained), "--tables", str(tmp_path / "my.tables")])
    monkeypatch.undo()
    generate.main(["--ckpt", str(trained), "--tables", str(tmp_path / "my.tables")])


def test_with_tables_to_fill_it_never_pauses():
    for learned in (None, evidence.Evidence()):
        drafter = Adaptive(evidence=learned)
        use_up_credit(drafter)
        drafter.start([1, 2])
        drafter.propose_batch([drafter], [[1, 2]], [9])
        assert bool(drafter.top_k) == bool(learned)


def test_a_wild_temperature_and_a_half_written_entry_leave_a_sound_file(file):
    learned = load_tables(file, VOCABULARY)
    decoder = Decoder(tune(tiny_model()), None, Adaptive(4, evidence=learned))
    decoder.generate([[1]], Sampling(40, temperature=1e38))
    learned.tables.keys[0, tables.KEPT_WAYS - 1] = 1  # as Ctrl-C in `record` can leave it
    save_tables(file, learned, VOCABULARY)
    assert abs(load_tables(file, VOCABULARY).weights).max() < 6


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_new_file_is_private_and_an_old_one_keeps_its_mode(file, mode):
    learned = load_tables(file, VOCABULARY)
    file.unlink()
    save_tables(file, learned, VOCABULARY)
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(mode)
    save_tables(file, learned, VOCABULARY)
    assert file.stat().st_mode & 0o777 == mode


def test_a_file_made_meanwhile_is_not_replaced(file):
    learned = load_tables(file, VOCABULARY)
    file.write_text("mine")
    with pytest.raises(UserError, match="the result is in") as error:
        save_tables(file, learned, VOCABULARY)
    kept = load_tables(str(error.value).split()[-1], VOCABULARY)
    assert file.read_text() == "mine" and (kept.tables.counts == learned.tables.counts).all()


@pytest.mark.parametrize("target, why", [("link", "to itself"), ("my.tables/x", "not a folder")])
def test_a_link_that_cannot_be_written_is_refused_before_the_run(file, refusal, target, why):
    file.with_name("link").symlink_to(target)
    assert why in refusal(generate, "--ckpt", "absent", "--tables", file.with_name("link"))
