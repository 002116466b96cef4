"""Other people's checkpoints, against transformers; and those that must be refused."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import edit, tiny_model, train_args
from safetensors.torch import load_file, save_file

from nanolook import convert, generate, train
from nanolook import eval as evaluate
from nanolook.checkpoint import load_model, meta_model, save_checkpoint
from nanolook.cli import options
from nanolook.config import ModelConfig
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune, weight_dtype
from nanolook.drafters.adaptive import Adaptive
from nanolook.errors import UserError
from nanolook.lookahead import Lookahead
from nanolook.model import MLP
from nanolook.storage.hub import find_folder
from nanolook.storage.tensor_file import read_tensors
from nanolook.text.chat import ChatTemplate
from nanolook.text.tokenizer import load_tokenizer

IDS = torch.arange(40).view(2, 20) * 7 % 50
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
          "original_max_position_embeddings": 32}  # fmt: skip


def reference(folder, **settings):
    torch.manual_seed(0)
    shape = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**shape | {"num_attention_heads": 4} | settings)
    model = transformers.LlamaForCausalLM(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 0.2 if weight.dim() == 1 else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size="20KB")
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_key_value_heads": 2, "tie_word_embeddings": True},
        {"num_key_value_heads": 1, "head_dim": 12, "attention_bias": True, "mlp_bias": True},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 1000.0}},
    ],
)
def test_logits_equal_transformers(tmp_path, settings):
    wanted = reference(tmp_path, **settings)(IDS).logits
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    torch.testing.assert_close(load_model(tmp_path)(IDS), wanted, atol=1e-5, rtol=0)
    torch.testing.assert_close(tune(load_model(tmp_path))(IDS), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_packed_half_weights_are_the_same_weights(tmp_path, dtype):
    wanted = reference(tmp_path, attention_bias=True).to(dtype).float()(IDS).logits
    found = tune(load_model(tmp_path, dtype))(IDS)
    tolerance = 1e-3 if found.dtype == torch.float32 else 0.05
    torch.testing.assert_close(found.float(), wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "stored, flags, kept",
    [
        (torch.bfloat16, "", torch.bfloat16),
        (torch.float16, "", torch.float16),
        (torch.float32, "", torch.float32),
        (torch.bfloat16, "--dtype float32", torch.float32),
        (torch.bfloat16, "--kernels torch", torch.float32),
    ],
)
def test_decoding_keeps_16_bit_weights_by_default(tmp_path, stored, flags, kept):
    model = tiny_model().to(stored)
    save_checkpoint(tmp_path, model.config, model.state_dict())
    args = generate.parse(["--ckpt", str(tmp_path), "--device", "cpu", *flags.split()])
    assert weight_dtype(options.load(args, decoding=True)[0]) == kept
    assert weight_dtype(options.load(args)[0]) == torch.float32


def test_keeping_16_bit_weights_does_not_round_a_users_buffer(tmp_path, monkeypatch):
    model, build = tiny_model().bfloat16(), MLP.__init__
    save_checkpoint(tmp_path, model.config, model.state_dict())

    def with_slope(self, *args):
        build(self, *args)
        self.register_buffer("slope", torch.tensor(0.7071), persistent=False)

    monkeypatch.setattr(MLP, "__init__", with_slope)
    assert tune(load_model(tmp_path, None)).model.layers[0].mlp.slope == torch.tensor(0.7071)


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_holds_one_copy_of_the_weights(tmp_path):
    shape = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8}
    model = meta_model(ModelConfig(vocab_size=12, num_attention_heads=8, **shape))
    weights = {k: torch.ones(w.shape, dtype=torch.bfloat16) for k, w in model.state_dict().items()}
    save_checkpoint(tmp_path, model.config, weights)
    tune(tiny_model())  # so that the library is loaded
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before = memory("VmHWM")
    tune(load_model(tmp_path, None))
    assert 0.9 < (memory("VmHWM") - before) / sum(w.nbytes for w in weights.values()) < 1.25


def test_every_kind_of_tensor_is_read(tmp_path):
    tensors = {"a": torch.randn(5001), "b": torch.randn(3, 41).bfloat16(), "c": torch.randn(9001)}
    tensors |= {"count": torch.tensor(7), "empty": torch.ones(0, 3), "odd": torch.ones(3).bool()}
    path = tmp_path / "file.safetensors"
    save_file(tensors, path)
    torch.testing.assert_close(dict(read_tensors(path)), tensors, atol=0, rtol=0)
    assert dict(read_tensors(path, "^c$"))["c"].equal(tensors["c"])
    with pytest.raises(UserError, match="changed while it was read"):
        for _ in read_tensors(path):
            os.truncate(path, 100)


def test_an_older_checkpoint(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}
    model = reference(tmp_path / "new", rope_parameters=rope)
    shutil.copy(tmp_path / "new/config.json", tmp_path)
    old = {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2}, "pretraining_tp": 2}
    edit(
        tmp_path / "config.json",
        rope_parameters=None,
        auto_map={"A": "b.C"},
        eos_token_id=[2, 7],
        **old,
    )
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9}')
    stored = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(model.state_dict() | stored, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(load_model(tmp_path)(IDS), model(IDS).logits, atol=1e-5, rtol=0)
    assert load_model(tmp_path).config.eos_token_id == (2, 7, 9)


@pytest.mark.parametrize("spell", [int, str, lambda token: [str(token)]], ids=range(3))
def test_python_stops_at_the_generation_configs_eos(folder, spell):
    (whole,) = Decoder(load_model(folder)).generate([[1, 2]], Sampling(9))
    eos = whole.ids[3]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": spell(eos)}))
    (done,) = Decoder(load_model(folder)).generate([[1, 2]], Sampling(9))
    assert (done.ids, done.finish) == (whole.ids[: whole.ids.index(eos) + 1], "eos")


@pytest.fixture
def folder(tmp_path):
    model = tiny_model()
    save_checkpoint(tmp_path / "model", model.config, model.state_dict())
    return tmp_path / "model"


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"format_version": 2}, "format version 2"),
        ({"num_hidden_layers": 5}, "lacks model.layers.4"),
        ({"num_hidden_layers": 3}, "unexpected model.layers.3"),
        ({"intermediate_size": 50}, "has shape"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, refusal, changes, named):
    edit(folder / "config.json", **changes)
    assert named in refusal(generate, "--ckpt", folder)


@pytest.mark.parametrize(
    "name, size", [("model.safetensors", 3000), ("model.safetensors", 0), ("config.json", 40)]
)
def test_a_truncated_file(folder, refusal, name, size):
    os.truncate(folder / name, size)
    assert name in refusal(generate, "--ckpt", folder)


def test_a_checkpoint_runs_no_code(folder, refusal, trained):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    torch.save({"weight": Marker()}, folder / "pytorch_model.bin")
    assert "not a plain set of tensors" in refusal(generate, "--ckpt", folder)
    assert not (folder / "ran").exists()
    index = {"weight_map": {"a": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside the folder" in refusal(generate, "--ckpt", folder)
    load_tokenizer(trained).save(folder)
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(UserError, match="unsafe"):
        ChatTemplate(load_tokenizer(folder)).ask("hello")


def test_a_tokenizer_larger_than_the_vocabulary(folder, refusal, trained):
    load_tokenizer(trained).save(folder)
    assert "400 tokens but vocab_size is 12" in refusal(generate, "--ckpt", folder)


@pytest.mark.parametrize("kv", ["copy", "average"])
def test_converting(folder, tmp_path, kv):
    line = f"--layer-types lasagna-bottom-2 --kv {kv}".split()
    convert.main(["--ckpt", str(folder), "--out", str(tmp_path / "new"), *line])
    old, new = load_file(folder / "model.safetensors"), load_model(tmp_path / "new").state_dict()
    own, readers = (old[f"model.layers.{i}.self_attn.v_proj.weight"] for i in (2, 3))
    wanted = own if kv == "copy" else (own + readers) / 2
    torch.testing.assert_close(new["model.layers.2.self_attn.v_proj.weight"], wanted)
    assert len(old.keys() - new.keys()) == 4


def test_a_run_trained_here_loads_in_transformers(trained):
    text = "def wrap(text):\n\tif  x:\n        return 'é 你好 🙂'\n"
    ids = load_tokenizer(trained).encode(text)
    assert transformers.AutoTokenizer.from_pretrained(trained)(text).input_ids == ids
    batch = torch.tensor([ids])
    wanted = transformers.AutoModelForCausalLM.from_pretrained(trained)(batch).logits
    torch.testing.assert_close(load_model(trained)(batch), wanted, atol=1e-5, rtol=0)


def test_a_real_chat_model_equals_transformers(smol):
    theirs, tokenizer = transformers.AutoTokenizer.from_pretrained(smol), load_tokenizer(smol)
    turn = [{"role": "user", "content": "Count from one to ten, twice. 你好 🙂"}]
    prompt = ChatTemplate(tokenizer).encode(turn)
    assert prompt == theirs.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    peer = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    text = peer.generate(torch.tensor([prompt]), max_new_tokens=20, repetition_penalty=1.2)
    wanted, model = text[0, len(prompt) :].tolist(), tune(load_model(smol))
    for drafter in (None, Lookahead(), Adaptive()):
        decoder = Decoder(model, tokenizer, drafter)
        (done,) = decoder.generate([prompt], Sampling(20, repetition_penalty=1.2))
        assert (done.ids, done.text) == (wanted, theirs.decode(wanted, skip_special_tokens=True))


@pytest.mark.parametrize("name", ["other.safetensors", "a.pt", "a.gguf", "pytorch_model.bin"])
def test_a_file_never_stands_for_its_neighbour(folder, refusal, name):
    shutil.copy(folder / "model.safetensors", folder / name)
    assert f"{name} is not what" in refusal(generate, "--ckpt", folder / name)
    for own in ("model.safetensors", "config.json"):
        assert find_folder(folder / own) == folder


@pytest.mark.parametrize(
    "content",
    [
        b"<!DOCTYPE html>",
        b"Entry not found",
        b"error: 403",
        b"version https://git-lfs",
        b"PK\x03\x04",
        b"",
    ],
)
def test_an_error_page_in_place_of_the_weights(folder, refusal, content):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(content)
    assert "pytorch_model.bin is" in refusal(generate, "--ckpt", folder)


@pytest.mark.parametrize(
    "change, flags, named",
    [
        (lambda weight: weight.to(torch.int8), "", "torch.int8; give a checkpoint of floats"),
        (lambda weight: weight * torch.nan, "", "not finite"),
        (lambda weight: weight * 1e7, "--dtype float16", "not finite"),
        (lambda weight: weight * 1e5, "--dtype float16 --kernels torch", "not finite"),
    ],
    ids=range(4),
)
def test_weights_that_cannot_give_a_right_result(
    trained, corpus, tmp_path, refusal, change, flags, named
):
    folder = shutil.copytree(trained / "best", tmp_path / "model")
    weights = load_file(trained / "model.safetensors")
    names = [name for name in weights if "layers.1.mlp" in name]
    save_file(
        weights | {name: change(weights[name]) for name in names}, folder / "model.safetensors"
    )
    line = "--ckpt", folder, *flags.split()
    assert named in refusal(generate, *line, "--json")
    assert named in refusal(evaluate, *line, "--text", corpus, "--json")
    assert named in refusal(evaluate, *line, "--text", corpus, "--window", 8)
    if not flags:
        assert named in refusal(
            convert, *line, "--out", tmp_path / "a", "--layer-types", "pizza-top-2"
        )
        assert named in refusal(
            train, *train_args(corpus, tmp_path / "a", f"train.init_from={folder}")
        )
        assert not (tmp_path / "a").exists()
