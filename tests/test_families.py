"""Mistral, Qwen2, Qwen3 and YaRN, against transformers."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import LAYOUTS, edit, tiny_model
from internals import Stepper

from nanolook import convert, generate, train
from nanolook.checkpoint import load_model, read_config, save_checkpoint
from nanolook.config import ModelConfig
from nanolook.decoding.approximate import warm_start
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Tree
from nanolook.errors import UserError, notice_once
from nanolook.kvcache import Streaming
from nanolook.lookahead import Lookahead
from nanolook.storage.hf_config import from_hugging_face
from nanolook.text.tokenizer import load_tokenizer

IDS = torch.arange(60).view(2, 30) * 7 % 50
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 6}
MIXED = ["sliding_attention", "full_attention"] * 2
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 6}),
    "mistral, no window": ("mistral", {"sliding_window": None, "head_dim": 12}),
    "ministral": ("ministral", {"sliding_window": 6, "head_dim": 8, "layer_types": MIXED}),
    "qwen2": ("qwen2", {"sliding_window": 6, "max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen2, upper layers slide": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen2, layer_types": ("qwen2", SLIDING | {"layer_types": MIXED}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3, all of it": (
        "qwen3",
        SLIDING
        | {"head_dim": 8, "attention_bias": True, "max_window_layers": 2, "rope_parameters": YARN},
    ),
    "yarn": ("llama", {"rope_parameters": YARN}),
}
EACH = ["mistral", "qwen2, layer_types", "qwen3, all of it"]


def publish(folder, family, settings):
    torch.manual_seed(0)
    shape = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 40, "eos_token_id": None}
    shape |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = json.loads(json.dumps(shape | {"max_position_embeddings": 256} | settings))
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, 1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder)
    return model


def theirs(folder, **how):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **how
    )
    assert not any(report.values())
    return model


def assert_equal(ours, reference):
    torch.testing.assert_close(ours, reference, atol=1e-4, rtol=0)


def tune_once(start, out_dir, corpus, trained, *overrides):
    data = [f"data.train={corpus}", f"data.tokenizer={trained}", "data.block_size=16"]
    loop = ["train.steps=1", "train.batch_size=2", "train.eval_rows=2", "train.lr=0.01"]
    (out_dir.parent / "tune.yaml").write_text(f"train: {{init_from: {start}, out_dir: {out_dir}}}")
    train.main([str(out_dir.parent / "tune.yaml"), *data, *loop, *overrides])


@pytest.mark.one_in(4)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_greedy_tokens_and_the_way_back(name, tmp_path, corpus, trained, capsys):
    notice_once.cache_clear()
    reference = publish(tmp_path / "start", *FAMILIES[name])
    wanted = reference.generate(IDS[:1, :9], max_new_tokens=24)[0, 9:].tolist()
    for kernels in ("torch", "auto"):
        model = tune(load_model(tmp_path / "start"), kernels)
        with torch.no_grad():  # so that the C kernels run
            assert_equal(model(IDS), reference(IDS).logits)
        for drafter in (None, Lookahead(), Adaptive(8)):
            (done,) = Decoder(model, drafter=drafter).generate([IDS[0, :9]], Sampling(24))
            assert done.ids == wanted
    assert "note:" not in capsys.readouterr().err  # no kernel fell back, nor did the replay

    tune_once(tmp_path / "start", tmp_path / "run", corpus, trained)
    back = theirs(tmp_path / "run")
    assert type(back) is type(reference)
    assert_equal(load_model(tmp_path / "run")(IDS), back(IDS).logits)
    assert all(not w.equal(reference.state_dict()[k]) for k, w in back.state_dict().items())
    back.load_state_dict(reference.state_dict())
    assert_equal(back(IDS).logits, reference(IDS).logits)  # so no setting was lost
    tune_once(tmp_path / "start", tmp_path / "run", corpus, trained, "train.steps=2")


@pytest.mark.parametrize(
    "family, changes",
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 6, "max_window_layers": 0}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": None, "attention_bias": True}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 2, "finetuned": True}}),
        ("qwen3", {"rope_scaling": YARN, "original_max_position_embeddings": 16}),
        ("mistral", {"sliding_window": 6, "layer_types": MIXED}),
    ],
    ids=range(6),
)
def test_a_config_as_it_was_published_or_edited(tmp_path, family, changes):
    publish(tmp_path, family, {})
    stored = json.loads((tmp_path / "config.json").read_text())
    for key in ["layer_types", "rope_parameters", *["head_dim"] * (family == "qwen3")]:
        stored.pop(key, None)
    (tmp_path / "config.json").write_text(json.dumps(stored | {"rope_theta": 500} | changes))
    model = load_model(tmp_path)
    assert_equal(model(IDS), theirs(tmp_path)(IDS).logits)
    save_checkpoint(tmp_path / "again", model.config, model.state_dict())
    assert_equal(model(IDS), theirs(tmp_path / "again")(IDS).logits)


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_a_key_that_is_left_out_has_its_familys_default(family):
    ours = from_hugging_face({"model_type": family})
    wanted = transformers.AutoConfig.for_model(family)
    keys = "vocab_size intermediate_size num_key_value_heads max_position_embeddings bos_token_id"
    assert all(getattr(ours, key) == getattr(wanted, key) for key in keys.split())
    assert ours.layout.roles[-1].window == wanted.sliding_window


@pytest.mark.parametrize(
    "keys",
    [
        {"attention_factor": 1.7},
        {"beta_fast": 4, "beta_slow": 0.5},
        {"beta_fast": 4, "truncate": False},
        {"beta_fast": 2, "beta_slow": 2, "truncate": False},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"mscale": 2.0, "mscale_all_dim": 0, "attention_factor": None},
        {"factor": None},
    ],
    ids=str,
)
def test_each_key_of_yarn(tmp_path, keys):
    reference = publish(tmp_path, "llama", {"head_dim": 32, "rope_parameters": YARN | keys})
    model = load_model(tmp_path)
    assert_equal(model(IDS), reference(IDS).logits)
    save_checkpoint(tmp_path / "again", model.config, model.state_dict())
    assert_equal(model(IDS), theirs(tmp_path / "again")(IDS).logits)


def test_yarn_lengthens_the_context():
    model = tiny_model(max_position_embeddings=64, rope_scaling=YARN)
    (done,) = Decoder(model).generate([[1] * 250], Sampling(20))
    assert (len(done.ids), done.finish) == (6, "context")


@torch.inference_mode()
def test_a_key_that_is_moved_gets_yarns_gain_once():
    model = tiny_model(rope_scaling=YARN | {"attention_factor": 2.0}, **LAYOUTS["lckv"])
    stepper, tree = Stepper(model), Tree(4, 3)
    stepper.read([3, 4, 5, 6])
    tree.guess([5])
    warm_start(stepper.cache, model.ops, [0], [tree])
    lengths = stepper.cache.kv[2][0][0].norm(dim=-1)  # [KV heads, cells]
    torch.testing.assert_close(lengths[:, 4], lengths[:, 1])


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", EACH)
@pytest.mark.parametrize("layout", ["lasagna-bottom-2", "pizza-bottom-2", "sandwich-top-3"])
def test_every_layout_in_every_mode(name, layout, tmp_path, corpus, trained):
    publish(tmp_path / "start", *FAMILIES[name])
    convert.main([f"--ckpt={tmp_path}/start", f"--out={tmp_path}/new", f"--layer-types={layout}"])
    tune_once(tmp_path / "new", tmp_path / "run", corpus, trained, "model.use_sequential=true")
    model = load_model(tmp_path / "run")
    windows = [[r.window for r in read_config(tmp_path / n).layout.roles] for n in ("start", "run")]
    assert windows[0] == windows[1] and 6 in windows[0]
    reference = theirs(tmp_path / "run", trust_remote_code=True)
    assert_equal(model(IDS), reference(IDS).logits)
    wanted = reference.generate(IDS[:, :9], max_new_tokens=12, eos_token_id=None)[:, 9:].tolist()
    for drafter, streaming in ((Lookahead(), None), (Adaptive(8), Streaming(2, 30))):
        decoder = Decoder(tune(model), None, drafter, 2, streaming)
        assert [c.ids for c in decoder.generate(IDS[:, :9], Sampling(12, eos=()))] == wanted


@pytest.mark.parametrize("name", EACH)
def test_shared_layers_compute_what_their_family_does(name, tmp_path):
    """With no attention output and no MLP in layer 0, layer 1 can read it and lose nothing."""
    reference = publish(tmp_path, *FAMILIES[name])
    first, second = reference.model.layers[:2]
    for weight in (*first.self_attn.o_proj.parameters(), first.mlp.down_proj.weight):
        weight.data.zero_()
    first.input_layernorm.load_state_dict(second.input_layernorm.state_dict())
    kv = {k: w for k, w in second.self_attn.state_dict().items() if k[0] in "kv"}
    first.self_attn.load_state_dict(kv, strict=False)
    reference.save_pretrained(tmp_path)
    layout = ["--sharing=index", "--layer-types=0_0_2_3"]
    convert.main([f"--ckpt={tmp_path}", f"--out={tmp_path}/new", *layout])
    assert_equal(load_model(tmp_path / "new")(IDS), reference(IDS).logits)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", EACH)
def test_tritons_kernels_train_and_decode_it(name, tmp_path):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    family, settings = FAMILIES[name]
    two = {"num_hidden_layers": 2} | ({"layer_types": MIXED[:2]} if family != "mistral" else {})
    reference = publish(tmp_path, family, settings | two)
    model, ids = load_model(tmp_path, device=device), IDS[:1, :8]
    tune(model, "rmsnorm,swiglu,rope,attention,graphs")
    model(ids[:, :-1].to(device), targets=ids[:, 1:].to(device))[0].backward()
    reference(ids, labels=ids).loss.backward()
    for key, weight in reference.named_parameters():
        assert_equal(model.get_parameter(key).grad.cpu(), weight.grad)
    (done,) = Decoder(model, drafter=Lookahead(1, 2, 1)).generate(ids, Sampling(2))
    assert done.ids == reference.generate(ids, max_new_tokens=2)[0, 8:].tolist()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_new_qwen3_trains_in_bfloat16(tmp_path, corpus, trained):
    shape = "hidden_size=32 intermediate_size=32 num_hidden_layers=2 num_attention_heads=2"
    overrides = [f"model.{each}" for each in [*shape.split(), "model_type=qwen3"]]
    tune_once("null", tmp_path / "run", corpus, trained, "train.dtype=bfloat16", *overrides)
    assert type(theirs(tmp_path / "run")) is transformers.Qwen3ForCausalLM


@pytest.mark.parametrize("name", EACH)
def test_a_fit_beats_no_fit(name, tmp_path, capsys):
    reference = publish(tmp_path, *FAMILIES[name])
    errors = []
    for out, more in (("plain", ["--kv=copy"]), ("fitted", ["--fit", "--tokens=1024"])):
        layout = ["--sharing=cla", "--layer-types=2_2_2_1"]
        convert.main([f"--ckpt={tmp_path}", f"--out={tmp_path / out}", *layout, *more])
        errors.append((load_model(tmp_path / out)(IDS) - reference(IDS).logits).norm())
    assert errors[1] < errors[0]
    assert "cache saved" in capsys.readouterr().out
    before, after = (load_model(tmp_path / out).state_dict() for out in ("plain", "fitted"))
    assert all(".3.self_attn" in key for key in before if not before[key].equal(after[key]))


def test_a_mistral_says_what_its_cache_holds(tmp_path, trained, capsys):
    publish(tmp_path, *FAMILIES["mistral"])
    load_tokenizer(trained).save(tmp_path)
    generate.main([f"--ckpt={tmp_path}", "--max-new-tokens=2"])
    assert "512 B a token in float32, for a sliding window of 6" in capsys.readouterr().err


def test_what_a_family_cannot_do_is_refused(tmp_path, refusal):
    publish(tmp_path / "a", *FAMILIES["qwen2"])
    line = "--ckpt", tmp_path / "a", "--out", tmp_path / "new", "--layer-types", "pizza-top-2"
    assert "cannot run a qwen2" in refusal(convert, *line, "--format", "lckv")
    for changes, named in (
        ({"layer_types": MIXED}, "slide, but no size is set"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"layer_types": MIXED[:3]}, "3 entries"),
        ({"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel"),
        ({"rope_parameters": {"full_attention": YARN}}, "each type of layer"),
    ):
        folder = shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
        edit(folder / "config.json", **changes)
        assert named in refusal(generate, "--ckpt", folder)
    for settings, named in (
        ({"model_type": "qwen2", "mlp_bias": True}, "no mlp_bias"),
        ({"sliding_layers": (32,)}, "no layer"),
        ({"rope_scaling": YARN | {"beta_fst": 3}}, "no beta_fst"),
    ):
        with pytest.raises(UserError, match=named):
            ModelConfig(**settings)
