"""PEFT's LoRA adapters, against transformers' model with the update added by a hook."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import tiny_model, train_args
from safetensors.torch import load_file, save_file

import nanolook
from nanolook import convert, generate, loaded, train
from nanolook.checkpoint import load_model, read_config, save_checkpoint
from nanolook.storage.folder import fingerprint
from nanolook.text.tokenizer import load_tokenizer

IDS = torch.arange(40).view(2, 20) * 37 % 400
Q = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.1.mlp.down_proj"
EMBED = "model.embed_tokens"


class Adapter:
    """A tied base in base/, and what PEFT would save and compute for an adapter in lora/."""

    def __init__(self, tokenizer, dtype=torch.float32):
        model = tiny_model(vocab_size=400, tie_word_embeddings=True, attention_bias=True).to(dtype)
        save_checkpoint(Path("base"), model.config, model.state_dict(), tokenizer)
        self.peer = transformers.LlamaForCausalLM.from_pretrained("base", dtype=torch.float32)
        self.peer.requires_grad_(False)
        self.tensors = {}

    def lora(self, name, rank=2, scale=3.0, bias=False, dora=False):
        module = self.peer.get_submodule(name)
        weight = module.weight.T if name == EMBED else module.weight
        a, b = torch.randn(rank, weight.shape[1]) / 9, torch.randn(len(weight), rank) / 9
        names = ("embedding_A", "embedding_B") if name == EMBED else ("A.weight", "B.weight")
        parts = dict(zip(names, (a, b), strict=True))
        parts |= {"B.bias": torch.randn(len(weight))} if bias else {}
        parts |= {"magnitude_vector": torch.rand(len(weight))} if dora else {}
        self.tensors |= {f"{name}.lora_{key}": value for key, value in parts.items()}

        def adapted(_, inputs, out):
            hidden = a.T[inputs[0]] if name == EMBED else inputs[0] @ a.T
            out = out + scale * (hidden @ b.T + parts.get("B.bias", 0))
            if dora:  # the test's DoRA is on a module with no bias
                out = out * parts["magnitude_vector"] / (weight + scale * b @ a).norm(dim=1)
            return out

        module.register_forward_hook(adapted)
        return self

    def trained(self, name):
        """Gives one module a weight of its own, with new values."""
        module, _, key = name.replace(".base_layer", "").rpartition(".")
        module = self.peer.get_submodule(module)
        self.tensors[name] = torch.randn_like(getattr(module, key)) / 5
        setattr(module, key, torch.nn.Parameter(self.tensors[name]))
        return self

    def save(self, folder="lora", **settings):
        Path(folder).mkdir(exist_ok=True)
        tensors = {f"base_model.model.{name}": each for name, each in self.tensors.items()}
        save_file(tensors, f"{folder}/adapter_model.safetensors")
        usual = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 6}
        usual |= {"base_model_name_or_path": "base", "target_modules": ["q_proj"]}
        usual |= {"loftq_config": {}, "layer_replication": None, "lora_dropout": 0.1}
        Path(folder, "adapter_config.json").write_text(json.dumps(usual | settings))
        return self

    def check(self, folder="lora"):
        model = load_model(folder)
        torch.testing.assert_close(model(IDS), self.peer(IDS).logits, atol=1e-4, rtol=0)
        assert read_config(folder) == model.config
        return model


@pytest.fixture
def adapter(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Adapter(load_tokenizer(trained))


def test_alone_and_beside_its_base(adapter):
    adapter.lora(Q).lora(DOWN).save()
    assert adapter.check().config.tie_word_embeddings
    assert load_tokenizer("lora").fingerprint == load_tokenizer("base").fingerprint
    adapter.check("lora/adapter_model.safetensors")
    torch.save(load_file("lora/adapter_model.safetensors"), "lora/adapter_model.bin")
    Path("lora/adapter_model.safetensors").unlink()
    shutil.copy("base/config.json", "lora")  # as axolotl saves it
    adapter.check()
    before = fingerprint(Path("base"))
    adapter.save("base", base_model_name_or_path="./gone").check("base")
    assert fingerprint(Path("base")) != before


def test_ranks_and_scales(adapter):
    adapter.lora(Q, rank=4, scale=6 / 2).lora(DOWN, rank=2, scale=5 / 2**0.5)
    patterns = {"rank_pattern": {"proj": 9, r"0\..*q_proj": 4}, "alpha_pattern": {"down_proj": 5}}
    adapter.save(use_rslora=True, **patterns).check()


def test_dora(adapter):
    adapter.lora(DOWN, dora=True).lora(EMBED, dora=True).save(use_dora=True).check()


def test_biases(adapter):
    adapter.trained(f"{Q}.base_layer.bias").trained("model.layers.2.self_attn.v_proj.bias")
    adapter.lora(Q, bias=True).save(bias="all", lora_bias=True).check()


@pytest.mark.parametrize("name", [EMBED, "lm_head"])
def test_one_side_of_a_tied_model(adapter, name):
    assert not adapter.lora(name).save().check().config.tie_word_embeddings


def test_modules_to_save(adapter):
    adapter.lora(Q).trained("lm_head.weight").trained("model.norm.weight")
    adapter.save(modules_to_save=["lm_head", "norm"]).check()


def test_a_resized_vocabulary(adapter):
    adapter.peer.resize_token_embeddings(408, mean_resizing=False)
    adapter.tensors[f"{EMBED}.base_layer.weight"] = adapter.peer.lm_head.weight.data
    assert adapter.lora(EMBED).save().check().config.vocab_size == 408


def test_a_small_update_to_16_bit_weights_is_kept(adapter, trained):
    adapter = Adapter(load_tokenizer(trained), torch.bfloat16).lora(Q, scale=0.01)
    adapter.save(lora_alpha=0.02)
    with torch.no_grad():
        found = nanolook.load("lora").model(IDS)
    torch.testing.assert_close(found, adapter.peer(IDS).logits, atol=1e-4, rtol=0)


def test_an_adapter_is_float32_where_other_models_get_16_bits(adapter, monkeypatch):
    adapter.lora(Q).save()
    on_a_gpu = {"auto": torch.bfloat16, "float32": torch.float32}
    monkeypatch.setattr(loaded, "pick_dtype", lambda name, _: on_a_gpu[name])
    dtypes = [nanolook.load(name, kernels="torch").model.dtype for name in ("base", "lora")]
    assert dtypes == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("key, named", [("teacher", "teacher"), ("init_from", "lora")])
def test_a_run_notices_another_base(adapter, corpus, refusal, key, named):
    adapter.lora(Q).save()
    Path("tune.yaml").write_text(f"train: {{{key}: lora}}\nmodel: {{num_attention_heads: 4}}")
    args = train_args(corpus, "run", "train.steps=1", "train.eval_rows=0", config="tune.yaml")
    train.main(args)
    weights = load_file("base/model.safetensors")
    save_file({name: 2 * each for name, each in weights.items()}, "base/model.safetensors")
    assert f"{named} has changed" in refusal(train, *args)
    adapter.save(base_model_name_or_path="run")
    assert "would replace its teacher" in refusal(train, *args[:-1], "train.teacher=lora")


def test_training_and_converting_save_the_merged_model(adapter, corpus):
    adapter.lora(Q).lora("lm_head").save()
    convert.main(["--ckpt=lora", "--out=converted", "--format=transformers"])
    Path("tune.yaml").write_text("train: {init_from: lora, teacher: lora, lr: 1.0e-9}")
    train.main(train_args(corpus, "run", "train.steps=1", config="tune.yaml"))
    shutil.rmtree("base")
    for folder in ("converted", "run"):
        adapter.check(folder)
        assert load_tokenizer(folder) and not list(Path(folder).glob("adapter*"))


def test_what_cannot_be_merged_is_refused_by_name(adapter, refusal):
    adapter.lora(Q)
    for settings, named in (
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type=SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"r": 3}, "lora_A.weight has shape [2, 32]"),
        ({"rank_pattern": {"(": 2}}, "no regex"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path: it is empty"),
        ({"base_model_name_or_path": "./gone"}, "base_model_name_or_path: ./gone: no such"),
        ({"base_model_name_or_path": "lora"}, "has an adapter too"),
    ):
        adapter.save(**settings)
        assert named in refusal(generate, "--ckpt", "lora")
    whole = adapter.tensors
    for tensors, named in (
        ({}, "holds no LoRA weights"),
        (whole | {f"{Q}.lora_E": torch.ones(2)}, "lora_E is not implemented"),
        (whole | {"score.weight": torch.ones(2)}, "unexpected score.weight"),
        ({name.replace(".0.", ".9."): w for name, w in whole.items()}, "no such module"),
    ):
        adapter.tensors = tensors
        adapter.save()
        assert named in refusal(generate, "--ckpt", "lora")
    Path("lora/adapter_model.safetensors").unlink()
    assert "no adapter_model.safetensors" in refusal(generate, "--ckpt", "lora")


def test_tokenizer_settings_without_their_tokenizer_are_refused(adapter, refusal):
    adapter.lora(Q).save()
    Path("lora/chat_template.jinja").write_text("mine")
    assert "has chat_template.jinja but no tokenizer" in refusal(generate, "--ckpt", "lora")
