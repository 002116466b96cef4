"""Quantized weights and the int8 cache, from loading to decoding. The kernels have other tests."""

import copy
import inspect
import json
import pickle
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, json_lines, naive_logits, tiny_model
from safetensors.torch import load_file, save_file
from torch import nn

import nanolook
from nanolook import eval as evaluate
from nanolook import generate
from nanolook.checkpoint import load_model, save_checkpoint
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.runner import Runner
from nanolook.decoding.tuning import cache_dtype, tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.errors import UserError
from nanolook.kernels import quantized, rounding
from nanolook.kernels.kv import from_cells, to_cells
from nanolook.kernels.quantized_weight import Quantized
from nanolook.kernels.runtime import launch
from nanolook.kvcache import Streaming, bytes_per_cell
from nanolook.measuring.scoring import text_logits
from nanolook.model import MLP
from nanolook.quantizing import quantize

IDS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4]
ODD = {"vocab_size": 70, "hidden_size": 72, "intermediate_size": 50}


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@torch.inference_mode()
def read(model, ids=IDS, streaming=None):
    runner = Runner(model, streaming=streaming)
    runner.reserve(1, len(ids))
    return torch.cat(list(runner.read(ids, all_logits=True)))


def weights_of(model):
    return {name: w for name, w in model.named_parameters() if isinstance(w, Quantized)}


def same_integers(a, b):
    pairs = zip(weights_of(a).values(), weights_of(b).values(), strict=True)
    return all(all(map(torch.equal, x.parts, y.parts)) for x, y in pairs)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_beats_scaling_by_the_largest_and_spares_the_inputs_that_count(bits):
    torch.manual_seed(0)
    matrix, most = torch.randn(50, 64), 2 ** (bits - 1) - 1

    def errors(input_scales):
        parts = rounding.quantize(matrix, bits, input_scales)
        return (Quantized(parts, matrix.shape, torch.float32, 8).read() - matrix).square()

    groups = matrix.view(50, 2, 32)
    scales = groups.abs().amax(2, keepdim=True) / most
    naive = ((groups / scales).round() * scales - groups).square()
    even = errors(torch.ones(2, 32))
    assert 0.5 * naive.mean() < even.mean() < 0.9 * naive.mean()
    uneven = errors(torch.ones(2, 32).index_fill(1, torch.tensor(5), 0.5))
    assert uneven[:, 5].mean() < 0.6 * even[:, 5].mean()


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("weights, least, most", [("int8", 0.003, 0.06), ("int4", 0.1, 0.6)])
@pytest.mark.parametrize("layout", ["standard", "lckv"])
def test_a_quantized_model_is_near_the_naive_one(layout, weights, least, most, kernels):
    model = tiny_model(**ODD, **LAYOUTS[layout], attention_bias=True, tie_word_embeddings=True)
    wanted = naive_logits(model, IDS)
    tune(quantize(model, weights, kernels=kernels), kernels)
    assert least < distance(read(model), wanted) < most
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert repr(model.lm_head).endswith("int8)") and weights in repr(model.model.layers[0].mlp)

    plain = tiny_model(**ODD, **LAYOUTS[layout], attention_bias=True, tie_word_embeddings=True)
    for name, weight in weights_of(model).items():  # then only the activations' rounding is left
        plain.get_parameter(name).data = weight.clone()
    assert distance(read(model), naive_logits(plain, IDS)) < 0.05


def test_the_integers_depend_on_neither_the_threads_nor_the_random_state(monkeypatch):
    models = []
    for threads in (1, 2):
        monkeypatch.setattr(launch.threads, "count", lambda threads=threads: threads)
        model = tiny_model(**ODD)
        state = torch.manual_seed(threads).get_state()
        models.append(quantize(model, "int4"))
        assert torch.get_rng_state().equal(state)
    assert same_integers(*models)
    assert models[0].model.layers[1].mlp.up_proj.weight.input_scales.std() > 0.01


def test_steps_are_replayed_and_a_copy_decodes_alike(capsys):
    model = tune(quantize(tiny_model(**ODD).bfloat16(), "int4"), cache="int8")
    decoders = [Decoder(each, None, Adaptive(5)) for each in (model, copy.deepcopy(model))]
    first, second = (each.generate([IDS], Sampling(12))[0].ids for each in decoders)
    assert first == second and decoders[0].runner.executor.recordings
    assert "note" not in capsys.readouterr().err
    assert cache_dtype(tune(model, cache="float")) == torch.bfloat16


def test_an_edit_may_read_a_weight_and_keep_its_own_in_floats(monkeypatch):
    def forward(self, x):
        gate = F.linear(x, self.gate_proj.weight) + self.extra(x)
        return self.down_proj(F.silu(gate) * (x @ self.up_proj.weight.detach()[:50].t()))

    monkeypatch.setattr(MLP, "forward", forward)
    model = tiny_model(**ODD)
    for block in model.model.layers:
        block.mlp.extra = nn.Linear(72, 50)
    wanted = read(model)
    tune(quantize(model.bfloat16(), "int8"))
    assert distance(read(model), wanted) < 0.08
    assert type(block.mlp.extra.weight) is nn.Parameter and block.mlp.up_proj.weight.bits == 8


def test_an_assigned_matmul_is_what_runs():
    def clamped(model):
        linear = model.ops.linear
        model.ops.linear = lambda *args: linear(*args).clamp(-0.5, 0.5)
        return read(model)

    assert distance(clamped(tune(quantize(tiny_model(), "int8"))), clamped(tiny_model())) < 0.06


@pytest.mark.parametrize("weights", ["float", "int8"])
def test_a_hook_may_read_the_weights_as_a_logit_lens_does(weights):
    model = tune(tiny_model() if weights == "float" else quantize(tiny_model(), weights))
    head, mlp, seen = tiny_model().lm_head.weight.detach(), model.model.layers[0].mlp, []

    def lens(module, _, out):
        found = F.linear(out, model.lm_head.weight) * module.up_proj.weight.norm()
        seen.append(distance(found, F.linear(out, head) * size))

    size = tiny_model().model.layers[0].mlp.up_proj.weight.detach().norm()
    wanted = Decoder(model).generate([IDS], Sampling(6))[0].ids
    mlp.register_forward_hook(lens)
    assert Decoder(model).generate([IDS], Sampling(6))[0].ids == wanted
    assert len(seen) == 6 and max(seen) < 0.02


def test_an_edit_to_the_reference_is_what_runs(monkeypatch, capsys):
    model = tune(quantize(tiny_model(), "int8"))
    before = read(model)
    monkeypatch.setattr(quantized, "round_activations", lambda x, bits: x.sign())
    assert distance(read(model), before) > 0.3
    assert "quantized_linear in kernels/ was edited" in capsys.readouterr().err


def test_training_saving_and_writing_are_refused_by_name(tmp_path):
    model = tune(quantize(tiny_model(), "int4"))
    ids, weight = torch.tensor([IDS]), model.model.layers[0].mlp.up_proj.weight
    before, logits = weight.clone(), read(model)
    attempts = {
        "trained": [
            lambda: model(ids).sum().backward(),
            lambda: model(ids, targets=ids)[0].backward(),
        ],
        "saved": [
            model.state_dict,
            model.model.layers[0].state_dict,
            lambda: pickle.dumps(model),
            lambda: save_checkpoint(tmp_path, model.config, dict(model.named_parameters())),
        ],
        "changed": [
            lambda: model.load_state_dict({k: 2 * w for k, w in tiny_model().named_parameters()}),
            weight.zero_,
            lambda: weight.data.mul_(2),
            lambda: weight.__setitem__(0, 0.0),
            lambda: weight.T[3].add_(1),
            lambda: torch.add(before, 1, out=weight),
            lambda: setattr(weight, "data", 2 * before),
        ],
        "shared": [model.share_memory, lambda: torch.from_dlpack(weight)],
    }
    for what, calls in attempts.items():
        for call in calls:
            with pytest.raises(UserError, match=f"int[48] weights cannot be {what}"):
                call()
    assert weight.equal(before) and weight[2].tolist() == before[2].tolist()
    assert read(model).equal(logits) and not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="quantized already"):
        quantize(model, "int8")


def test_a_model_moves_and_is_cast_with_its_integers():
    model = quantize(tiny_model(), "int8", kernels="torch")
    wanted = read(model)
    assert distance(read(model.bfloat16()).float(), wanted) < 0.1 and model.dtype == torch.bfloat16
    weight = model.to("meta").lm_head.weight
    assert weight.is_meta and all(part.is_meta for part in weight.parts)


def test_loading_gives_what_quantizing_gives_and_lets_go_of_the_file(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    with torch.inference_mode():
        loaded = nanolook.load(folder, weights="int4", cache="int8")
    assert same_integers(loaded.model, quantize(load_model(trained), "int4", loaded.tokenizer))
    before = read(loaded.model)
    path = folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert read(loaded.model).equal(before) and cache_dtype(loaded.model) == torch.int8


def test_a_float32_norm_keeps_its_digits_beside_a_bfloat16_embedding(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    stored = load_file(trained / "model.safetensors")
    mixed = {name: each.bfloat16() if each.dim() == 2 else each for name, each in stored.items()}
    save_file(mixed, folder / "model.safetensors")
    norm = nanolook.load(folder, weights="int8").model.model.norm
    assert norm.weight.equal(stored["model.norm.weight"])


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_named(trained, tmp_path, name):
    folder = shutil.copytree(trained, tmp_path / "run")
    weights = {key: each.clone() for key, each in load_file(trained / "model.safetensors").items()}
    weights[name].view(-1)[3] = torch.nan
    weights[name] = weights[name].to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"{name} is not finite"):
        nanolook.load(folder, weights="int8")


def test_an_unknown_format_is_refused_before_a_download():
    for flag in ("weights", "cache"):
        with pytest.raises(UserError, match=f"{flag} is 'int2'; use float or int8"):
            nanolook.load("nobody/nothing", **{flag: "int2"})


def test_the_flags_of_generate(trained, capsys, refusal):
    def ids(*flags):
        generate.main(["--ckpt", str(trained), "--json", "--max-new-tokens", "12", *flags])
        printed = capsys.readouterr()
        return json_lines(printed.out)[0]["ids"], printed.err

    both = "--weights int4 --cache int8 --temperature 1".split()
    plain, said = ids(*both, "--decode", "plain")
    assert "a token in int8" in said
    assert ids(*both, "--draft", str(trained), "--draft-weights", "int8")[0] == plain
    assert "needs --draft" in refusal(generate, "--ckpt", trained, "--draft-weights", "int8")


def test_eval_scores_with_the_weights_and_through_the_cache(trained, corpus, capsys):
    found = []
    for flags in ("", "--cache int8", "--weights int8"):
        line = f"--ckpt {trained} --text {corpus} --block 32 --max-blocks 2 --json {flags}"
        evaluate.main(line.split())
        found.append(json.loads(capsys.readouterr().out)["perplexity"])
    assert len(set(found)) == 3 and max(found) < 1.01 * min(found)


def test_a_cell_is_within_half_a_step_and_passes_on_what_is_not_finite():
    heads = torch.randn(3, 5, 64) * torch.logspace(-20, 20, 5)[:, None]
    heads[0, 0], heads[1, 0, 7], heads[2, 0, 7] = 0, torch.nan, torch.inf
    back = from_cells(to_cells(heads, torch.int8), torch.float32)
    assert ((back - heads).abs() <= heads.abs().amax(2, keepdim=True) / 252)[:, 1:].all()
    assert not back[0, 0].any() and not back[1:, 0, 7].isfinite().any()
    config = tiny_model(head_dim=64).config
    assert bytes_per_cell(config, torch.int8) / bytes_per_cell(config, torch.bfloat16) == 66 / 128


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_int8_cache_is_near_the_naive_model_with_sinks_too(layout, kernels):
    model = tiny_model(**LAYOUTS[layout])
    wanted = naive_logits(model, IDS * 2, sink=2, window=9)
    found = read(tune(model, kernels, "int8"), IDS * 2, Streaming(2, 9))
    assert 1e-3 < distance(found, wanted) < 0.03


def test_approximate_decoding_rotates_the_keys_of_an_int8_cache():
    model = tiny_model(**LAYOUTS["lckv"], initializer_range=0.05)
    texts = []
    for cache in ("float", "int8"):
        decoder = Decoder(tune(model, cache=cache), None, Adaptive(6), approximate=1)
        texts.append(decoder.generate([IDS], Sampling(10))[0].ids)
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_smollm2_stays_near_its_own_predictions(smol):
    """llama.cpp's Q8_0 and Q4_0 have a KL of 0.0035 and 0.2 on WikiText-2."""
    loaded = nanolook.load(smol)
    ids = loaded.tokenizer.encode(inspect.getdoc(copy))[:160]

    @torch.inference_mode()
    def log_probs(model):
        return text_logits(Runner(model), [ids])[0].log_softmax(1)

    wanted = log_probs(loaded.model)
    models = {0.002: tune(loaded.model, cache="int8")}
    models |= {0.003: nanolook.load(smol, weights="int8").model}
    models |= {0.16: nanolook.load(smol, weights="int4").model}
    for most, model in models.items():
        assert 0 < F.kl_div(log_probs(model), wanted, reduction="batchmean", log_target=True) < most
