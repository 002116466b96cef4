"""Whatever transformers would act on in a folder is honoured and saved again, or is named."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import edit, tiny_model
from safetensors.torch import load_file, save_file

import nanolook
from nanolook import convert, generate, train
from nanolook.checkpoint import load_model, save_checkpoint
from nanolook.errors import notice_once
from nanolook.model import Llama
from nanolook.text.chat import ChatTemplate
from nanolook.text.tokenizer import load_tokenizer

IDS = torch.arange(20)[None] * 37 % 400
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 1.0, "repetition_penalty": 1.1}
TEMPLATES = {"default": "U{{ messages[0].content }}", "tool_use": "T{{ tools }}", "rag": "R"}


@pytest.fixture(autouse=True)
def start(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notice_once.cache_clear()
    model = tiny_model(vocab_size=400, tie_word_embeddings=True, num_hidden_layers=2).bfloat16()
    save_checkpoint(Path("start"), model.config, model.state_dict(), load_tokenizer(trained))
    return Path("start")


def tune(corpus, steps=1):
    Path("tune.yaml").write_text("train: {init_from: start, out_dir: run, lr: 1.0e-9}")
    data = f"data.train={corpus}", "data.block_size=16"
    train.main(
        ["tune.yaml", *data, f"train.steps={steps}", "train.batch_size=2", "train.eval_rows=2"]
    )


def saved_again(corpus):
    convert.main(["--ckpt=start", "--out=new", "--format=transformers"])
    tune(corpus)
    return [Path("new"), Path("run"), Path("run/best")]


def add_weights(folder, more):
    path = folder / "model.safetensors"
    save_file({k: w.clone() for k, w in load_file(path).items()} | more, path, {"format": "pt"})


def their_logits(folder):
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def test_a_tied_flag_with_a_head_of_its_own(start, corpus):
    add_weights(start, {"lm_head.weight": torch.randn(400, 32).bfloat16()})
    wanted = their_logits(start)
    for folder in (start, *saved_again(corpus)):
        torch.testing.assert_close(load_model(folder)(IDS), wanted, atol=1e-4, rtol=0)
        torch.testing.assert_close(their_logits(folder), wanted, atol=1e-4, rtol=0)


def test_the_weights_that_the_config_names(start, refusal):
    shutil.copy(start / "model.safetensors", start / "final.safetensors")
    add_weights(start, {"model.norm.weight": torch.zeros(32)})
    edit(start / "config.json", transformers_weights="final.safetensors")
    torch.testing.assert_close(load_model(start)(IDS), their_logits(start), atol=1e-4, rtol=0)
    for name in ("../start/final.safetensors", "absent.safetensors"):
        edit(start / "config.json", transformers_weights=name)
        assert name in refusal(generate, "--ckpt", start)


def test_templates_and_sampling_settings_are_saved_again(start, corpus):
    (start / "additional_chat_templates").mkdir()
    (start / "chat_template.jinja").write_text(TEMPLATES["default"])
    for name in ("tool_use", "rag"):
        (start / f"additional_chat_templates/{name}.jinja").write_text(TEMPLATES[name])
    (start / "generation_config.json").write_text(json.dumps(SAMPLING | {"eos_token_id": 7}))
    folders = saved_again(corpus)
    shutil.rmtree(start)
    edit(Path("run/generation_config.json"), top_k=5)
    tune(corpus, steps=2)
    for folder in folders:
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATES
        settings = transformers.GenerationConfig.from_pretrained(folder)
        assert settings.to_dict().items() >= SAMPLING.items()
    assert json.loads(Path("new/generation_config.json").read_text())["eos_token_id"] == 7
    settings = transformers.GenerationConfig.from_pretrained("run")
    assert (settings.top_k, settings.eos_token_id) == (5, [7, load_tokenizer("run").eos_id])
    Path("run/generation_config.json").write_text('{"top_k":6}')
    Path("run/config.json").unlink()
    tune(corpus, steps=2)  # the run is finished, so this writes only what is gone
    assert Path("run/generation_config.json").read_text() == '{"top_k":6}'

    tokenizer = load_tokenizer("new")
    shutil.rmtree("new")
    template = ChatTemplate(tokenizer)
    question = [{"role": "user", "content": "hi"}]
    assert tokenizer.decode(template.encode(question)) == "Uhi"
    assert tokenizer.decode(template.encode(question, tools=[{"a": 1}])) == "T[{'a': 1}]"


def test_an_older_configs_sampling_settings_are_saved_again(start, corpus):
    edit(start / "config.json", eos_token_id=2, **SAMPLING)
    for folder in saved_again(corpus):
        settings = transformers.GenerationConfig.from_pretrained(folder)
        assert (settings.do_sample, settings.temperature, settings.eos_token_id) == (True, 0.6, 2)


@pytest.mark.parametrize("name", ["adapter_config.json", "additional_chat_templates/default.jinja"])
def test_a_run_is_not_saved_beside_a_file_that_would_change_it(corpus, name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("{}")
    with pytest.raises(SystemExit, match=f"{name} is not this run's"):
        tune(corpus)


@pytest.mark.parametrize(
    "file, settings, listed",
    [
        ("generation_config.json", SAMPLING, "do_sample=true, temperature=0.6, repetition_pen"),
        ("generation_config.json", SAMPLING | {"do_sample": False}, "repetition_penalty=1.1)"),
        ("generation_config.json", {"temperature": 0.6, "suppress_tokens": [], "top_k": 5}, None),
        ("config.json", {"num_beams": 4, "top_k": 50}, "num_beams=4)"),
    ],
)
def test_one_line_says_which_sampling_settings_are_left_out(start, capsys, file, settings, listed):
    draft = shutil.copytree(start, "draft")
    Path(draft, "generation_config.json").write_text('{"num_beams": 9}')
    stored = json.loads((start / file).read_text()) if (start / file).exists() else {}
    (start / file).write_text(json.dumps(stored | settings))
    for load in (
        lambda: generate.main(["--ckpt=start", "--draft=draft", "--max-new-tokens=1"]),
        lambda: nanolook.load(start),
    ):
        notice_once.cache_clear()
        load()
        notes = [line for line in capsys.readouterr().err.splitlines() if "sampling" in line]
        assert [f"({listed}" in note for note in notes] == [True] * bool(listed)


@pytest.mark.parametrize("where", ["beside", "TRL", "value_head.safetensors"])
def test_a_value_head_is_loaded_if_the_model_has_one(start, capsys, monkeypatch, where):
    head = {"v_head.summary.weight": torch.randn(1, 32), "v_head.summary.bias": torch.randn(1)}
    if where == "TRL":
        weights = load_file(start / "model.safetensors")
        weights = {f"pretrained_model.{name}": w.clone() for name, w in weights.items()}
        save_file(weights | head, start / "model.safetensors")
    elif where == "beside":
        add_weights(start, head)
    else:
        save_file(head, start / where)
    assert load_model(start, None).dtype == torch.bfloat16
    assert capsys.readouterr().err.count("the value head is left out") == 1

    def with_head(self, config, build=Llama.__init__):
        build(self, config)
        self.v_head = torch.nn.ModuleDict({"summary": torch.nn.Linear(32, 1)})

    monkeypatch.setattr(Llama, "__init__", with_head)
    notice_once.cache_clear()
    torch.testing.assert_close(load_model(start).v_head.state_dict(prefix="v_head."), head)
    assert not capsys.readouterr().err


def test_a_checkpoints_code_is_said_to_be_left_out(start, capsys):
    (start / "custom_generate").mkdir()
    edit(start / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    load_model(start)
    said = capsys.readouterr().err
    assert "custom_generate/ is left out" in said and "auto_map in config.json is left" in said


@pytest.mark.parametrize(
    "file, key",
    [("config.json", "configuration_files"), ("tokenizer_config.json", "fast_tokenizer_files")],
)
def test_versioned_files_are_refused(start, refusal, file, key):
    edit(start / file, **{key: ["other.4.0.0.json"]})
    assert key in refusal(generate, "--ckpt", start)


def test_a_tokenizer_in_another_format_is_not_dropped(start, refusal):
    (start / "tokenizer.model").rename(start / "tekken.json")
    assert "tekken.json" in refusal(convert, "--ckpt", start, "--out=new", "--format=transformers")
