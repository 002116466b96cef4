"""A researcher's edits, each made on a copy of the source: every path runs them, and alike."""

import json
import re
import shlex

import pytest
import torch
import transformers
from forks import exit_code, start
from helpers import ROOT, TINY_RUN, copy_source, tiny_model
from probe_edits import IDS

from nanolook.checkpoint import load_model
from nanolook.decoding.tuning import tune
from nanolook.errors import UserError
from nanolook.kernels import kv
from nanolook.kernels.attention import tree_attention

PAGE = (ROOT / "docs/changing-the-model.md").read_text(encoding="utf-8")
NEW_KEY = "    num_trained_encoders: int | None = None  # b - 1\n"


def documented(number, page=PAGE):
    """A diff of the manual, as replacements."""
    diff = re.findall("```diff\n(.*?)```", page, re.DOTALL)[number]
    for name, hunk in re.findall(r"^--- (.*)\n((?:(?!--- ).*\n)+)", diff, re.MULTILINE):
        lines = hunk.splitlines(keepends=True)
        yield name, *("".join(each[1:] for each in lines if each[0] != sign) for sign in "+-")


def in_model(old, new):
    return "model.py", old, new


def before(anchor, added):
    return in_model(anchor, added + anchor)


def after(anchor, added):
    return in_model(anchor, anchor + added)


def apply(folder, edits):
    for name, old, new in edits:
        source = (folder / name).read_text(encoding="utf-8")
        assert source.count(old) == 1, old
        (folder / name).write_text(source.replace(old, new), encoding="utf-8")


O_PROJ = "        self.o_proj = linear(width, config.hidden_size, bias=config.attention_bias)\n"
SUBCLASS = """class Clipped(Linear):
    def forward(self, x):
        return super().forward(x).clamp(-0.5, 0.5)


"""
EDITS = {
    "1 + weight": [in_model("rms_norm(x, self.weight,", "rms_norm(x, 1 + self.weight,")],
    "a scaled gate": [in_model("gate = self.gate_proj(x)", "gate = 2 * self.gate_proj(x)")],
    "scaled Linear": [in_model("return self.ops.linear(", "return 0.8 * self.ops.linear(")],
    "Linear by hand": [
        in_model("self.ops.linear(x, self.weight, self.bias)", "x @ self.weight.clamp(-0.2, 0.2).T")
    ],
    "a subclass of Linear": [
        before("class RMSNorm", SUBCLASS),
        in_model("partial(Linear, bias=config.qkv_bias", "partial(Clipped, bias=False"),
    ],
    "K-norm": [in_model("return k, v", "return F.rms_norm(k, k.shape[-1:]), v")],
    "a soft cap with a gain of its own": [
        in_model("return self.lm_head(hidden)", "return (self.lm_head(hidden) * self.gain).tanh()"),
        before("        self.tie_weights()\n", "        self.gain = nn.Parameter(torch.ones(1))\n"),
    ],
    "a gate on attention, half of RoPE, and a buffer": [
        after(O_PROJ, "        self.gate = nn.Linear(config.hidden_size, width)\n"),
        after(O_PROJ, "        self.register_buffer('half_', torch.arange(8) % 4 < 2, False)\n"),
        in_model("out.flatten(2)", "out.flatten(2) * self.gate(x).sigmoid()"),
        in_model("return self.ops.rope(x, rows.cos_sin)",
                 "return self.ops.rope(x, rows.cos_sin).where(self.half_, x)"),
    ],
    "a parallel block, and positions": [
        in_model("        if rows.kv_only:  "
                 "# the caller needs only the K/V, and ignores the output\n"
                 "            return attended, own\n", ""),
        in_model("normed, x = self.post_attention_layernorm(x, attended)",
                 "x = x + attended + rows.positions[..., None] / 9"),
    ],
    "operations of one's own": [
        before("        self.model = Stack(", """\
        self.ops.swiglu = lambda gate, up: F.gelu(gate) * up
        self.ops.attention = lambda *args, reference=self.ops.attention: reference(*args).tanh()
"""),
    ],
    "one MLP for two layers, and a learned inv_freq": [
        before("        self.norm = RMSNorm(", "        self.layers[1].mlp = self.layers[0].mlp\n"),
        after(O_PROJ, "        self.inv_freq = nn.Parameter(torch.ones(8))\n"),
        in_model("self.ops.rope(x, rows.cos_sin)",
                 "x * (rows.positions[..., None, None] * self.inv_freq).cos()"),
    ],
    "attention by hand": list(documented(1)),
    "ALiBi": [
        *documented(1),
        in_model("2 * torch.tanh(scores / self.head_size**0.5 / 2)",
                 "scores - mask.distance[:, None] / 2"),
    ],
}  # fmt: skip
REFERENCES = {
    "rope": ("kernels/rope.py", "cos_sin.chunk(2, dim=2)", "cos_sin.roll(1, 3).chunk(2, dim=2)"),
    "rms_norm": ("kernels/rmsnorm.py", "weight.shape, weight,", "weight.shape, 1 + weight,"),
    "swiglu": ("kernels/swiglu.py", "F.silu(gate)", "F.gelu(gate)"),
    "attention": ("kernels/attention.py", "scale=size**-0.5", "scale=1.0"),
}
MASKS = {
    "visible": [
        ("        return past &", "        past = past & (distance != 2)\n        return past &"),
        ("self._dense[0]", "self._dense[0] & (self.distance != 2)"),
    ],
    "bias": [(".log_()", ".log_().add_(3 * (torch.arange(visible.shape[2]) == 0))")],
}
HOOKS = {
    "on q_proj": "model.model.layers[2].self_attn.q_proj.register_forward_hook("
    "lambda _, x, out: out * torch.linspace(0, 3, 32))",
    "on lm_head": "model.lm_head.register_forward_hook(lambda _, x, out: out.cumsum(-1))",
    "before and after each block": """for block in model.model.layers:
    block.register_forward_pre_hook(lambda _, x: (x[0].roll(1, -1), *x[1:]))
    block.register_forward_hook(lambda _, x, out: ((x[0] + out[0]) / 2, out[1]))""",
    "in place, before and after each block": """for block in model.model.layers:
    block.register_forward_pre_hook(lambda _, x: (x[0].add_(torch.linspace(-1, 1, 32)), *x[1:]))
    block.register_forward_hook(lambda _, x, out: (out[0].mul_(0.7), out[1]))""",
    "a weight changed in place": "model.model.layers[1].self_attn.o_proj.weight.data.mul_(4)",
    "the embedding changed in place": "model.model.embed_tokens.weight.data[3] *= 2",
}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """Checks an edited copy. Returns its folder, its logits by layout, and what it printed."""

    def call(edits=(), hook="", triton=False, **settings):
        folder = copy_source(tmp_path_factory.mktemp("edit") / "source")
        apply(folder, edits)
        job = json.dumps({"hook": hook, "triton": triton, "settings": settings})
        code = exit_code(start(ROOT / "tests/probe_edits.py", job, cwd=folder))
        log = (folder / "log.txt").read_text()
        assert code == 0, log
        return folder, torch.load(folder / "result.pt"), log

    return call


@pytest.fixture(scope="module")
def unedited(probe):
    _, logits, log = probe()
    assert not log  # no kernel stood aside, and no weight was unpacked
    return logits


def assert_differs(logits, unedited):
    assert all((logits[name] - unedited[name]).abs().max() > 0.02 for name in unedited)


@pytest.mark.one_in(6)
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_the_model(probe, unedited, name):
    folder, logits, _ = probe(EDITS[name])
    assert_differs(logits, unedited)
    for layout in logits:  # the unedited code refuses what the edited copy saved
        with pytest.raises(UserError, match=r"an edited model\.py saved it"):
            load_model(folder / layout)


@pytest.mark.one_in(6)
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_or_a_change_after_tuning(probe, unedited, name):
    assert_differs(probe(hook=HOOKS[name])[1], unedited)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("name", REFERENCES)
def test_an_edited_reference_runs_in_place_of_its_kernel(probe, unedited, name):
    pytest.importorskip("triton")
    _, logits, log = probe([REFERENCES[name]], triton=not torch.cuda.is_available())
    assert_differs(logits, unedited)
    assert log.count("was edited") == log.count(f"note: {name} in kernels/ was edited") == 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", MASKS)
def test_an_edited_mask_runs_in_training_and_decoding(probe, unedited, name):
    _, logits, log = probe([("kernels/mask.py", *edit) for edit in MASKS[name]])
    assert_differs(logits, unedited)
    assert "was edited" in log


def test_an_edit_to_how_kv_are_read_turns_the_attention_kernel_off(monkeypatch):
    at = kv.CachedKV.at
    monkeypatch.setattr(kv.CachedKV, "at", lambda *args: (2 * each for each in at(*args)))
    assert tune(tiny_model()).ops.attention is tree_attention


def test_a_new_key_that_other_checkpoints_are_refused_for(probe, unedited):
    key = "nanolook/config.py", NEW_KEY, NEW_KEY + "    final_logit_softcapping: float = 0.0\n"
    cap = "self.config.final_logit_softcapping"
    head = in_model("self.lm_head(hidden)", f"{cap} * torch.tanh(self.lm_head(hidden) / {cap})")
    _, logits, _ = probe([key, head], final_logit_softcapping=1.5)
    for name in unedited:
        torch.testing.assert_close(logits[name], 1.5 * torch.tanh(unedited[name] / 1.5))


def test_the_manuals_key_is_olmos_and_its_commands_run(probe, unedited, corpus):
    folder, logits, _ = probe(list(documented(0)), clip_qkv=0.5)
    assert_differs(logits, unedited)
    llama = transformers.LlamaForCausalLM.from_pretrained(folder / "standard", hidden_act="silu")
    for name, module in llama.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            module.register_forward_hook(lambda _, x, out: out.clamp(-0.5, 0.5))
    torch.testing.assert_close(logits["standard"], llama(IDS).logits, atol=1e-4, rtol=0)

    train, generate = re.search("```console\n(.*?)```", PAGE, re.DOTALL)[1].splitlines()
    small = [*(each for each in TINY_RUN if "layers" not in each), f"data.train={corpus}"]
    for line, more in ((train, small), (generate, ["--max-new-tokens", "8"])):
        assert exit_code(start(*shlex.split(line)[1:], *more, cwd=folder)) == 0
    assert json.loads((folder / "out/clipped/config.json").read_text())["clip_qkv"] == 0.5

    # A second edit that is off by default leaves the first one's checkpoints open.
    second = [
        ("nanolook/config.py", NEW_KEY, NEW_KEY + "    logit_scale: float = 1.0\n"),
        in_model("self.lm_head(hidden)", "self.lm_head(hidden) * self.config.logit_scale"),
    ]
    apply(folder, second)
    line = "convert.py --ckpt out/clipped --layer-types pizza-bottom-2 --out out/converted"
    assert exit_code(start(*line.split(), cwd=folder)) == 0
    converted = json.loads((folder / "out/converted/config.json").read_text())
    assert converted["clip_qkv"] == 0.5 and converted["format_version"] == 3
    with pytest.raises(UserError, match=r"no logit_scale and no clip_qkv; .* model\.py"):
        load_model(folder / "out/converted")
