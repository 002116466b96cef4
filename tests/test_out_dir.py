"""A run touches only what it made, and does what was asked or refuses."""

import json
import os
import shutil
from copy import copy
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, contents, edit, logged
from safetensors.torch import load_file, save_file

from nanolook import convert, train
from nanolook.checkpoint import load_model
from nanolook.storage.config_file import load_config
from nanolook.storage.scratch import PREFIX, scratch_folder
from nanolook.storage.weights import read_notes
from nanolook.text.tokenizer import load_tokenizer
from nanolook.training import logs, resume
from nanolook.training.run_tokenizer import train_tokenizer

FIRST_RELEASE = ROOT / "tests/format-1"
OTHER_TEXT = "0123456789 +-*/ " * 30


def go(*overrides):
    train.main(["config.yaml", *overrides])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`run` is finished, and `old` is the same run as the first release left it."""
    home = shutil.copytree(FIRST_RELEASE, tmp_path_factory.mktemp("runs") / "home")
    (home / "run").rename(home / "old")
    (home / "other.txt").write_text(OTHER_TEXT)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        go()
    return home


@pytest.fixture(autouse=True)
def here(home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "here"))


@pytest.fixture
def refused(refusal):
    """The one line of a run that fails and leaves every file as it was."""

    def call(*overrides):
        before = contents(".")
        line = refusal(train, "config.yaml", *overrides)
        after = contents(".")
        assert {path: after.get(path) for path in before} == before
        assert all("tokens" in path.parts or path.name == ".lock" for path in after.keys() - before)
        return line

    return call


def note_of(folder, key):
    return read_notes(Path(folder, "model.safetensors"), "")[key]


def disk_full(*_):
    raise OSError(28, os.strerror(28))


def lose_the_state(folder):
    """As if it had been killed after saving best/, and before its first state."""
    for path in Path(folder).iterdir():
        if path.name not in ("best", "run.json", "metrics.jsonl"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    edit(Path(folder, "run.json"), has_state=False)


@pytest.mark.parametrize("name", ["x", "absent/../x", "x/absent/..", "link", "~/x", "x/"])
def test_a_checkpoint_in_out_dir_however_it_is_spelled(refused, monkeypatch, name):
    monkeypatch.setenv("HOME", os.getcwd())
    shutil.copytree("run/best", "x")
    os.symlink("x", "link")
    before = contents(".")
    assert "x/config.json is not this run's" in refused(f"train.out_dir={name}").replace(
        "link", "x"
    )
    assert contents(".") == before


@pytest.mark.parametrize(
    "name",
    "model.safetensors tokenizer.model tokenizer.json generation_config.json metrics.jsonl "
    "best/notes.txt pytorch_model.bin added_tokens.json state-9/mine run.json "
    "value_head.safetensors".split(),
)
def test_a_users_file_under_one_of_a_runs_names(refused, name):
    Path("x", name).parent.mkdir(parents=True)
    Path("x", name).write_text('{"step": 1}\n')
    named = "run.json" if name.startswith("state-") else name.split("/")[0]
    assert f"x/{named}" in refused("train.out_dir=x")
    assert not Path("x/.lock").exists()


@pytest.mark.parametrize("folder", ["run", "old"])
@pytest.mark.parametrize("name", ["generation_config.json", "best/generation_config.json"])
def test_a_stray_file_that_would_win_over_a_runs_own(refused, folder, name):
    Path(folder, name).write_text('{"eos_token_id": 7}')
    assert f"{folder}/{name} is not" in refused(f"train.out_dir={folder}", "train.steps=5")


@pytest.mark.parametrize("start", ["x", "x/best"])
def test_a_run_cannot_start_from_a_checkpoint_that_it_would_overwrite(refused, start):
    shutil.copytree("run/best", start)
    assert "is not this run's" in refused("train.out_dir=x", f"train.init_from={start}")


def test_a_users_weights_or_tokenizer_put_in_place_of_a_runs(refused):
    train_tokenizer(iter([OTHER_TEXT]), 300, Path("other"))
    shutil.copy("other/tokenizer.model", "run")
    assert "another tokenizer" in refused("train.steps=5", "data.tokenizer=run/best")
    shutil.copy("run/best/tokenizer.model", "run")
    edit(Path("run/config.json"), eos_token_id=[2, 7])
    assert "run/config.json was edited" in refused("train.steps=5")
    shutil.copy("old/model.safetensors", "run")
    assert "run/model.safetensors is not from the run" in refused("train.steps=5")


def test_a_lock_does_not_make_a_users_metrics_the_runs(refused):
    Path("x").mkdir()
    Path("x/.lock").touch()
    Path("x/metrics.jsonl").write_text('{"step": 1, "mine": 1}\n')
    assert "x/metrics.jsonl is not" in refused("train.out_dir=x")


def test_a_resume_loses_none_of_the_tokenizers_files():
    edit(Path("run/tokenizer_config.json"), chat_template="mine")
    go("train.steps=5", "data.tokenizer=old")
    Path("run/tokenizer_config.json").unlink()
    shutil.copytree("run/best", "fuller")
    Path("fuller/chat_template.jinja").write_text("new")
    go("train.steps=6", "data.tokenizer=fuller")
    assert load_tokenizer(Path("run")).files == load_tokenizer(Path("fuller")).files
    assert load_tokenizer(Path("run")).settings["chat_template"] == "mine"


def test_other_files_are_left_alone():
    names = "log.txt tokenizer/tokenizer.model tokens/mine .lock"
    for name in f"{names} state.partial/mine run.json.partial metrics.jsonl.partial".split():
        Path("x", name).parent.mkdir(parents=True, exist_ok=True)
        Path("x", name).write_text("mine")
    before = contents("x")
    go("train.out_dir=x")
    shutil.copytree("x/state-4", "x/state-2")  # a backup
    go("train.out_dir=x", "train.steps=5")
    assert before.items() <= contents("x").items()
    assert sorted(path.name for path in Path("x").glob("state-*")) == ["state-2", "state-5"]


@pytest.mark.parametrize("name", ["model.safetensors", "metrics.jsonl"])
def test_a_file_that_appears_while_a_run_starts(refusal, monkeypatch, name):
    monkeypatch.setattr(logs, "announce", lambda *_: Path("x", name).write_text("mine"))
    line = refusal(train, "config.yaml", "train.out_dir=x", "data.tokenizer=run")
    assert f"x/{name}" in line and Path("x", name).read_text() == "mine"
    if name == "model.safetensors":  # the run has trained, and what it saved can be resumed
        monkeypatch.setattr(logs, "announce", lambda *_: None)
        kept = line.split()[-1]
        go(f"train.out_dir={kept}", "train.steps=5")
        assert len(logged(Path(kept))) == 1 and note_of(kept, "step") == "5"


def test_a_refused_new_run_leaves_nothing(refused):
    before = contents(".")
    assert "too few" in refused("train.out_dir=a/b/c", "data.holdout=0.99")
    assert contents(".") == before


@pytest.mark.parametrize("folder", ["run", "old"])
def test_starting_again_replaces_the_attempt_only_once_it_saves(refused, monkeypatch, folder):
    lose_the_state(folder)
    where = f"train.out_dir={folder}"
    assert "which it starts from" in refused(where, f"train.init_from={folder}/best")
    with monkeypatch.context() as patch:
        patch.setattr("nanolook.training.run_state.write_json", disk_full)
        assert "No space" in refused(where)
    go(where, "train.save_every=3", "data.train=corpus.txt")
    assert logged(Path(folder)) == pytest.approx(logged(FIRST_RELEASE / "run"), abs=1e-4)


@pytest.mark.parametrize("folder", ["run", "old"])
def test_another_experiment_never_replaces_an_attempts_weights(refused, folder):
    shutil.copytree("run/best", "start")
    lose_the_state(folder)
    where = f"train.out_dir={folder}", "data.tokenizer=start"
    for change, named in (
        ("train.lr=0.01", "train.lr=0.03, not 0.01"),
        ("train.steps=2", "train.steps=4, not 2"),
        ("model.intermediate_size=8", "model.intermediate_size=16, not 8"),
        ("data.train=other.txt", "training data" if folder == "run" else "data.train"),
        ("train.init_from=start", "starting checkpoint" if folder == "run" else "init_from"),
        ("train.teacher=start", "train.teacher=None, not start"),
    ):
        line = refused(*where, change)
        assert named in line and f"delete {folder}/best/model.safetensors" in line
    Path(folder, "best/model.safetensors").unlink()
    go(*where, "train.eval_rows=0", "train.steps=2")
    assert not Path(folder, "best").exists() and len(logged(Path(folder))) == 2


def test_a_link_to_nowhere_as_out_dir(refusal):
    os.symlink("unmounted", "link")
    assert "link is not a folder" in refusal(train, "config.yaml", "train.out_dir=link/x")


def test_the_first_release_killed_before_any_save():
    Path("x").mkdir()
    Path("x/.lock").touch()
    shutil.copy("old/metrics.jsonl", "x")
    go("train.out_dir=x")
    assert logged(Path("x")) == pytest.approx(logged(Path("old")), abs=1e-4)


@pytest.mark.parametrize("folder", ["run", "old"])
def test_best_is_scored_again_on_a_new_validation_text(folder):
    args = f"train.out_dir={folder}", "data.validation=other.txt"
    weights = Path(folder, "best/model.safetensors")
    stored = load_file(weights)
    save_file(stored, weights, read_notes(weights, "") | {"val_loss": "99.0"})
    go(*args, "train.steps=5", "train.lr=0.3")  # worse, but under the loss in the header
    assert note_of(f"{folder}/best", "step") == "4"
    save_file(stored, weights, read_notes(weights, "") | {"val_loss": "0.0"})
    go(*args, "train.steps=15", "data.train=other.txt")
    assert note_of(f"{folder}/best", "step") == "15"


@pytest.mark.parametrize("lr", ["1e30", "1e19", "1e4", "30"])
def test_a_rate_that_diverges_never_replaces_the_good_state(refused, lr):
    often = "train.steps=7", "train.save_every=1", "train.eval_every=1"
    assert "lower train.lr and resume" in refused(*often, f"train.lr={lr}")
    go(*often)
    wanted = json.loads(Path("expected.json").read_text())["losses_to_step_7"]
    assert logged(Path("run")) == pytest.approx(wanted, abs=1e-4)


def test_a_save_that_fails_at_its_last_file_changes_nothing(refused, monkeypatch):
    monkeypatch.setattr("nanolook.training.run_state.write_json", disk_full)
    assert "No space" in refused("train.steps=8")


class Killed(BaseException):
    pass


@pytest.mark.one_in(2)
@pytest.mark.parametrize("folder", ["run", "new"])
def test_a_kill_at_any_rename_of_a_save(folder, monkeypatch):
    rename, left, args = Path.replace, [0], [f"train.out_dir={folder}", "train.steps=5"]

    def dying(path, target):
        left[0] -= PREFIX not in str(target) and "tokens" not in str(target)
        if left[0] < 0:
            raise Killed
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", dying)
    for allowed in range(2, 99):  # each attempt takes over from the last, and gets one further
        left[0] = allowed
        try:
            go(*args, "data.tokenizer=old", "train.eval_rows=1")
            break
        except Killed:
            continue
    assert allowed > 6 and len(logged(Path(folder))) == 5 and note_of(folder, "step") == "5"
    load_model(f"{folder}/best")


def test_a_kill_just_after_the_last_state_keeps_the_settings_that_made_it(refused, monkeypatch):
    rename = Path.replace

    def dying(path, target):
        rename(path, target)
        if Path(target).name.startswith("state-") and PREFIX not in str(target):
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", dying)
        go("train.steps=5", "train.lr=1e-3")
    assert "train.lr=0.001, not 0.03" in refused("train.steps=5")
    go("train.steps=5", "train.lr=1e-3")


@pytest.mark.parametrize(
    "change, named",
    [
        ("train.lr=1e-3", "train.lr=0.03, not 0.001"),
        ("train.seed=1", "train.seed=0, not 1"),
        ("train.batch_size=4", "train.batch_size=2, not 4"),
        ("train.init_from=old", "train.init_from=None, not old"),
        ("train.steps=3", "past the 3 asked for"),
        ("data.train=other.txt", "training data has changed"),
        ("data.validation=other.txt", "validation data has changed"),
    ],
)
def test_a_finished_run_refuses_what_it_did_not_do(refused, change, named):
    assert named in refused(change)


@pytest.mark.parametrize("output", ["run", "run.json"])
def test_a_finished_run_removes_what_a_kill_left_of_its_last_save(output):
    with scratch_folder(Path("elsewhere"), output) as scratch:
        left = shutil.copytree(scratch.parent, Path("run", scratch.parent.name))
    go()
    assert not left.exists()


@pytest.mark.parametrize("folder", ["run", "old"])
def test_a_finished_run_is_left_alone_and_gets_back_lost_weights(capsys, folder):
    args = f"train.out_dir=./{folder}/", "data.train=./corpus.txt", "train.log_every=2"
    before = contents(folder)
    go(*args)
    assert "is finished" in capsys.readouterr().err and before.items() <= contents(folder).items()
    weights = load_model(folder).state_dict()
    weights = {name: weight.clone() for name, weight in weights.items()}
    Path(folder, "model.safetensors").unlink()
    Path(folder, "tokenizer.model").unlink()
    go(*args)
    assert "model.safetensors was gone" in capsys.readouterr().err and load_tokenizer(Path(folder))
    torch.testing.assert_close(load_model(folder).state_dict(), weights, atol=0, rtol=0)


def test_a_resume_names_each_change_and_refuses_another_start(refused, capsys):
    assert "train.init_from=None, not old" in refused("train.steps=6", "train.init_from=old")
    go("train.steps=6", "train.lr=1e-3", "train.beta1=0.5")
    notes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("note")]
    assert [note.split()[3] for note in notes] == [
        "train.steps=4,",
        "train.lr=0.03,",
        "train.beta1=0.9,",
    ]


@pytest.mark.parametrize("folder", ["run", "old"])
def test_another_seed_is_another_experiment(refused, folder):
    args = f"train.out_dir={folder}", "train.seed=1"
    for longer in (["train.steps=9"], ["train.steps=null", "train.epochs=9"]):
        assert "train.seed=0, not 1; change it back" in refused(*args, *longer)
    lose_the_state(folder)
    assert "train.seed=0, not 1; change it back" in refused(*args)


def test_no_setting_changes_unnoticed():
    """Each is compared by its value or by the contents that it names, unless it is only a place."""
    out_dir = resume.check_folder(Path("run"))
    config = load_config("config.yaml", [])
    for section in ("data", "train"):
        settings = getattr(config, section)
        for key in asdict(settings):
            other = copy(settings)
            object.__setattr__(other, key, "other")
            changed = replace(config, **{section: other})
            noted = resume.check_changes(changed, out_dir, {"step": 4}, {}, 5, [])
            names = "train", "tokenizer", "init_from", "cache_dir", "out_dir"
            assert noted or key in (*names, "allow_changed_model")  # that only lifts a refusal


def test_the_start_is_known_by_its_weights(refused, capsys):
    go("train.out_dir=tuned", "train.init_from=old")
    assert "init_from=old, not run" in refused(
        "train.out_dir=tuned", "train.init_from=run", "train.steps=5"
    )
    Path("old").rename("moved")
    for name in ("old", "moved/model.safetensors"):
        go("train.out_dir=tuned", f"train.init_from={name}")
        assert "is finished" in capsys.readouterr().err
    shutil.copytree("run", "old")
    assert "old has changed" in refused("train.out_dir=tuned", "train.init_from=old")
    go("train.out_dir=tuned", "train.steps=5")
    assert "init_from=old, not None" in capsys.readouterr().err


def test_a_setting_with_no_effect_gets_a_note(capsys):
    go("train.out_dir=x", "train.steps=1", "train.epochs=3", "train.parallel=fsdp")
    printed = capsys.readouterr().err
    assert "epochs: no effect" in printed and printed.count("no effect") == 2


def test_epochs_count_the_sequences_already_seen():
    args = "train.out_dir=x", "train.steps=null", "train.batch_size=7", "data.tokenizer=run"
    go(*args)
    go(*args, "train.epochs=2", "train.batch_size=21")
    assert len(logged(Path("x"))) == 3 + 1 + 1  # an epoch has 23 sequences


def test_a_tilde_is_the_home_folder(monkeypatch, refused):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    shutil.copytree("old/best", "home/t")
    Path("home/t/tokenizer.json").write_text("its neighbour is the one that is asked for")
    go("train.out_dir=~/x", "data.tokenizer=~/t/tokenizer.model", "data.cache_dir=~/cache")
    assert Path("home/x/model.safetensors").exists() and Path("home/cache").exists()
    assert not Path("~").exists()
    assert "no home folder" in refused("train.out_dir=~nobody-at-all/x")
    Path("~").mkdir()  # where the first release put such a run
    Path("old").rename("~/old")
    go("train.out_dir=~/old", "train.steps=5")
    assert note_of("~/old", "step") == "5"


@pytest.mark.parametrize(
    "pattern, content",
    [
        ("best/model.safetensors", b"<html>"),
        ("model.safetensors", b""),
        ("state-4/*-00001-of-*", b"\x10\0\0\0\0\0\0\0{"),
        ("state-4/*-00032-of-*", None),
        ("tokens/*/00000.bin", b"\xff" * 396),
        ("metrics.jsonl", b"<html>\n"),
    ],
    ids=range(6),
)
def test_a_damaged_file_of_a_run(refused, pattern, content):
    shutil.rmtree("run/tokens")  # they are named for where the corpus stood
    go()
    (path,) = Path("run").glob(pattern)
    path.unlink() if content is None else path.write_bytes(content)
    assert str(path.parent) in refused("train.steps=5")


def test_metrics_saved_by_an_editor_or_cut_by_a_kill():
    path, before = Path("run/metrics.jsonl"), logged(Path("run"))
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b'{"step": 5, "lo\0\0')
    go("train.steps=5")
    assert logged(Path("run"))[:-1] == before


@pytest.mark.parametrize("out", ["empty", "a/b", "absent/../run"])
def test_a_failed_conversion_leaves_what_was_there(refusal, out):
    Path("empty").mkdir()
    Path("old/tokenizer.model").write_bytes(b"damaged")
    before = contents(".")
    refusal(convert, "--ckpt", "old", "--out", out, "--layer-types", "pizza-bottom-2")
    assert contents(".") == before
