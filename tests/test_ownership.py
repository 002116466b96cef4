"""A loaded model shares nothing: not with its file, with another thread, or with a copy."""

import copy
import io
import os
import pickle
import shutil
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import transformers
from helpers import tiny_model, train_args
from safetensors.torch import save

import nanolook
from nanolook import convert, train
from nanolook.checkpoint import build_model, load_model, save_checkpoint
from nanolook.conversion import pipeline
from nanolook.kernels.runtime import packed
from nanolook.model import MLP
from nanolook.text.tokenizer import load_tokenizer

IDS = torch.arange(9)[None]
WAYS = [("auto", "auto"), ("float32", "auto"), ("float32", "torch"), ("bfloat16", "torch")]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def saved(folder, trained, dtype=torch.bfloat16):
    model = tiny_model(vocab_size=400, tie_word_embeddings=True, mlp_bias=True).to(dtype)
    save_checkpoint(folder, model.config, model.state_dict(), load_tokenizer(trained))
    return model.float()


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def logprobs(loaded):
    return [token.logprob for token in loaded.stream("def", max_new_tokens=6, logprobs=0)]


@on_linux
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_files_may_go_once_the_model_is_loaded(tmp_path, trained, stored):
    saved(tmp_path, trained, stored)
    models = [nanolook.load(tmp_path, dtype=dtype, kernels=kernels) for dtype, kernels in WAYS]
    assert not is_mapped(tmp_path)
    before = [model.generate("def", max_new_tokens=4) for model in models]
    for file in tmp_path.iterdir():
        os.truncate(file, 0)
    assert [model.generate("def", max_new_tokens=4) for model in models] == before


@on_linux
def test_training_and_converting_let_go_of_their_sources(tmp_path, trained, corpus, monkeypatch):
    source = shutil.copytree(trained / "best", tmp_path / "source")
    forward, seen = MLP.forward, set()
    monkeypatch.setattr(MLP, "forward", lambda *x: seen.add(is_mapped(source)) or forward(*x))
    sources = f"train.init_from={source}", f"train.teacher={source}"
    train.main(train_args(corpus, tmp_path / "run", *sources, "train.steps=1"))
    assert seen == {False}

    def overwriting(*args):
        for file in source.iterdir():
            file.write_bytes(bytes(file.stat().st_size))
        return build_model(*args)

    (source / "generation_config.json").write_text('{"top_k": 3}')
    monkeypatch.setattr(pipeline, "build_model", overwriting)
    convert.main([f"--ckpt={source}", f"--out={tmp_path}/new", "--format=transformers"])
    assert load_model(tmp_path / "new")(IDS).equal(load_model(trained / "best")(IDS))
    assert "top_k" in (tmp_path / "new/generation_config.json").read_text()


@pytest.mark.parametrize("dtype, kernels", WAYS)
def test_a_model_is_saved_over_its_own_file(tmp_path, trained, dtype, kernels):
    original = saved(tmp_path, trained)
    model = nanolook.load(tmp_path, dtype=dtype, kernels=kernels).model
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(save(model.state_dict()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    again = load_model(tmp_path)
    assert again.config.tie_word_embeddings and again(IDS).equal(original(IDS))
    peer = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(peer(IDS).logits, original(IDS), atol=1e-4, rtol=0)


def test_a_pickle_whose_untied_head_is_its_embedding(tmp_path):
    model = tiny_model()
    save_checkpoint(tmp_path, model.config, model.state_dict())
    (tmp_path / "model.safetensors").unlink()
    model.lm_head.weight = model.model.embed_tokens.weight
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = load_model(tmp_path)
    loaded.lm_head.weight.data.zero_()
    assert loaded.model.embed_tokens.weight.equal(model.lm_head.weight)


def test_loading_changes_nothing_for_another_thread(tmp_path, trained, monkeypatch):
    saved(tmp_path, trained)
    wanted = pytest.approx(logprobs(nanolook.load(tmp_path, kernels="torch")), abs=1e-5)
    build, started, done = MLP.__init__, threading.Event(), threading.Event()

    def waiting(self, *args):
        if threading.current_thread() is not threading.main_thread():
            started.set()
            done.wait(60)
        build(self, *args)

    monkeypatch.setattr(MLP, "__init__", waiting)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(nanolook.load, tmp_path, kernels="torch")
        started.wait(60)
        try:
            assert not torch.nn.Linear(2, 2).weight.is_meta
            assert logprobs(nanolook.load(tmp_path, kernels="torch")) == wanted
        finally:
            done.set()
    assert logprobs(other.result()) == wanted


@pytest.mark.one_in(2)
@pytest.mark.parametrize("method", ["generate", "stream"])
def test_threads_take_turns_with_one_model(trained, monkeypatch, method):
    loaded = nanolook.load(trained, kernels="torch")
    wanted = loaded.generate("class", max_new_tokens=2)
    forward, others = MLP.forward, []

    def interrupted(*args):
        if not others:
            others.append(pool.submit(loaded.generate, "class", max_new_tokens=2))
            wait(others, timeout=0.05)
        return forward(*args)

    monkeypatch.setattr(MLP, "forward", interrupted)
    with ThreadPoolExecutor(1) as pool:
        next(iter(getattr(loaded, method)("def", max_new_tokens=1)), None)
    assert others[0].result() == wanted


def test_reading_a_pickle_silences_no_other_warning(tmp_path, monkeypatch):
    model, load = tiny_model(), torch.load
    save_checkpoint(tmp_path, model.config, model.state_dict())
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")

    def warning(*args, **kwargs):
        warnings.warn("from another thread", stacklevel=1)
        return load(*args, **kwargs)

    monkeypatch.setattr(torch, "load", warning)
    with pytest.warns(UserWarning, match="from another thread"):
        load_model(tmp_path)


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "way", [copy.deepcopy, through_torch, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copy_of_a_model_that_has_generated(tmp_path, trained, way):
    saved(tmp_path, trained)
    original = nanolook.load(tmp_path)
    answer = original.chat("def", max_new_tokens=3)
    wanted = pytest.approx(logprobs(original), abs=1e-5)
    classes = list(map(type, original.model.parameters()))
    twin, spoiled = way(original), way(original)
    assert list(map(type, original.model.parameters())) == classes and packed.Packed in classes
    assert twin.model.lm_head.weight is twin.model.model.embed_tokens.weight
    for weight in spoiled.model.parameters():
        weight.data.zero_()
    assert logprobs(original) == wanted != logprobs(spoiled)
    for weight in original.model.parameters():
        weight.data.zero_()
    assert logprobs(twin) == wanted
    assert twin.chat("def", max_new_tokens=3) == answer


def test_a_tuned_models_pickle_opens_without_the_c_kernels(tmp_path, trained, monkeypatch):
    original = saved(tmp_path, trained)
    stored = pickle.dumps(nanolook.load(tmp_path).model.lm_head.weight)
    monkeypatch.setattr(packed.build, "library", lambda: None)
    weight = pickle.loads(stored)
    assert type(weight) is torch.nn.Parameter and weight.equal(original.lm_head.weight)
