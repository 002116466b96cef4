"""A checkpoint with shared K/V, handed to someone else."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, ROOT, edit, naive_logits, run, tiny_model, train_args
from safetensors.torch import load_file

from nanolook import convert, generate, train
from nanolook.checkpoint import load_model, read_config, save_checkpoint
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.storage.hf_config import MODELING_FILE
from nanolook.text.tokenizer import load_tokenizer

INDEX = {"sharing": "index", "sliding_window": 5}
SHARED = {name: layout for name, layout in LAYOUTS.items() if layout} | {
    "rings": INDEX | {"layer_types": "0s_0s_2s_2", "tie_word_embeddings": True},
    "top": INDEX | {"layer_types": "3s_3s_3s_3s", "attention_bias": True},
    "chain": INDEX | {"layer_types": "0_0_1_2", "force_nodiag": True, "head_dim": 16},
    "scaled": {
        "layer_types": "lasagna-top-2",
        "rope_scaling": {"rope_type": "linear", "factor": 2},
    },
}


@pytest.fixture(scope="module")
def handed(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("handed")
    for name, layout in SHARED.items():
        model = tiny_model(vocab_size=400, **layout)
        save_checkpoint(folder / name, model.config, model.state_dict(), load_tokenizer(trained))
    env = {"HF_MODULES_CACHE": str(folder / "modules"), "PYTHONPATH": ""}
    run("tests/colleague.py", trained, *SHARED, env=env, cwd=folder)
    return folder


@pytest.mark.slow
def test_transformers_alone_gives_our_logits_and_text(handed, subtests):
    for name in SHARED:
        with subtests.test(name):
            got = torch.load(handed / name / "results.pt")
            model, ids = load_model(handed / name), got["ids"]
            wanted = model(ids, sequential=True)
            torch.testing.assert_close(got["logits"], wanted, atol=1e-4, rtol=0)
            torch.testing.assert_close(got["later"], wanted[:, 7:], atol=1e-4, rtol=0)
            torch.testing.assert_close(got["packed"][:, 2:], wanted[:, :9], atol=1e-4, rtol=0)
            torch.testing.assert_close(got["loss"], F.cross_entropy(wanted[0, :-1], ids[0, 1:]))
            if name != "scaled":
                naive = naive_logits(model, ids[0].tolist())
                torch.testing.assert_close(got["logits"][0], naive, atol=1e-4, rtol=0)
            decoder = Decoder(model, prefill=Prefill(sequential=bool(model.config.layout.spans)))
            texts = [
                c.ids
                for c in decoder.generate([ids[0].tolist(), ids[0, :5].tolist()], Sampling(12))
            ]
            assert got["greedy"] == texts[0] and got["batch"] == texts and got["states"] == 5

            roles = model.config.layout.roles
            grows = [
                any(r.source == p and not r.window for r in roles)
                for p in model.config.layout.producers
            ]
            assert got["held"] == [ids.shape[1] + 11 if each else 4 for each in grows]
            assert torch.equal(load_model(handed / name / "again")(ids, sequential=True), wanted)


@pytest.fixture
def shared(tmp_path, trained):
    model = tiny_model(vocab_size=400, forward_passes=3, **LAYOUTS["sliding"])
    save_checkpoint(tmp_path / "shared", model.config, model.state_dict(), load_tokenizer(trained))
    return tmp_path / "shared"


def test_a_checkpoints_code_is_never_run_or_passed_on(shared, tmp_path):
    (shared / MODELING_FILE).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (shared / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [2, 7]}')
    generate.main(["--ckpt", str(shared), "--max-new-tokens", "2"])
    new = tmp_path / "new"
    convert.main(["--ckpt", str(shared), "--out", str(new), "--layer-types", "pizza-bottom-2"])
    assert not (tmp_path / "ran").exists()
    ours = ROOT / "nanolook/storage" / MODELING_FILE
    assert (new / MODELING_FILE).read_bytes() == ours.read_bytes()
    assert json.loads((new / "generation_config.json").read_text())["temperature"] == 0.6


def test_either_format_can_be_written_from_the_other(shared, tmp_path, capsys):
    old, new = tmp_path / "old", tmp_path / "new"
    convert.main(["--ckpt", str(shared), "--out", str(old), "--format", "lckv"])
    convert.main(["--ckpt", str(old), "--out", str(new), "--format", "transformers"])
    assert "note:" not in capsys.readouterr().err
    stored = json.loads((old / "config.json").read_text())
    theirs = json.loads((ROOT / "tests/kv-sharing/lckv-yoco-sliding/config.json").read_text())
    assert all(stored[key] == theirs[key] for key in ("model_type", "architectures", "hidden_act"))
    assert (stored["layer_types"], stored["format_version"]) == ("0s_2s_2_2", 1)
    assert not (old / MODELING_FILE).exists() and "auto_map" not in stored
    assert read_config(old) == read_config(shared) and read_config(old).passes == (3, 2)
    for name in ("config.json", "model.safetensors"):
        assert (new / name).read_bytes() == (shared / name).read_bytes()
    assert (
        load_file(old / "model.safetensors").keys() == load_file(new / "model.safetensors").keys()
    )


@pytest.mark.parametrize(
    "change, named",
    [
        ({"format_version": 3}, "format version 3"),
        ({"kv_layout": [0, 1]}, "kv_layout"),
        ({"kv_layout": None}, "kv_layout"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"model_type": "qwen2"}, "qwen2"),
    ],
)
def test_a_wrong_config(shared, refusal, change, named):
    edit(shared / "config.json", **change)
    assert named in refusal(generate, "--ckpt", shared)


def test_a_run_keeps_a_modeling_file_of_its_own(corpus, tmp_path, refusal):
    out = tmp_path / "run"
    args = train_args(corpus, out, "model.layer_types=lasagna-bottom-2")
    out.mkdir()
    (out / MODELING_FILE).write_text("mine")
    assert "is not this run's" in refusal(train, *args)
    (out / MODELING_FILE).unlink()
    train.main(args)
    shutil.move(out / MODELING_FILE, tmp_path / "was")
    train.main(args)
    for folder in (out, out / "best"):
        assert (folder / MODELING_FILE).read_bytes() == (tmp_path / "was").read_bytes()
