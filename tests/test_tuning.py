"""A fast path changes how the model runs, and nothing that a user can do with it."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, tiny_model, train_args
from internals import block_scores
from torch import nn
from torch.nn.utils import prune

from nanolook import train
from nanolook.checkpoint import load_model
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.kernels import cross_entropy
from nanolook.kernels.runtime.packed import Packed
from nanolook.model import MLP

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2, 8, 1, 8]])


def packed(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, Packed)}


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def pair(request):
    """A tuned model, and the same one in plain float32."""
    model = tiny_model(tie_word_embeddings=True, mlp_bias=True).to(request.param)
    return tune(copy.deepcopy(model)), model.float()


def test_decoding_and_scoring_leave_every_matrix_packed(pair):
    tuned, plain = pair
    Decoder(tune(tuned)).generate(IDS.tolist(), Sampling(3))
    block_scores(tuned, IDS.tolist(), 2)
    assert sum(map(torch.Tensor.numel, tuned.parameters())) > 0
    assert packed(tuned) == {name for name, w in plain.named_parameters() if w.dim() == 2}
    assert [type(module) for module in tuned.modules()] == list(map(type, plain.modules()))


@torch.inference_mode()
def test_a_tuned_models_parts_can_be_read_and_called(pair):
    x = torch.randn(3, 32)
    ours, theirs = (model.model.layers[1] for model in pair)
    before = packed(pair[0])
    torch.testing.assert_close(ours.mlp.up_proj(x), theirs.mlp.up_proj(x))
    torch.testing.assert_close(ours.self_attn.o_proj.weight, theirs.self_attn.o_proj.weight)
    assert before - packed(pair[0]) == {"model.layers.1.self_attn.o_proj.weight"}
    assert not ours.self_attn.o_proj.weight.is_inference()


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("way", [copy.deepcopy, pickled, lambda model: tune(model, "torch")])
def test_a_tuned_model_can_be_copied_saved_and_trained(pair, way):
    tuned, plain = way(pair[0]), pair[1]
    for model in (tuned, plain):
        model(IDS[:, :-1], targets=IDS[:, 1:])[0].backward()
    torch.testing.assert_close(tuned.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([w.grad for w in model.parameters()] for model in (tuned, plain)))


def test_dropout_is_on_in_training_steps_alone(corpus, trained, tmp_path, monkeypatch):
    forward, modes = MLP.forward, set()

    def watched(self, x):
        modes.add((self.training, torch.is_grad_enabled()))
        return forward(self, x)

    monkeypatch.setattr(MLP, "forward", watched)
    train.main(train_args(corpus, tmp_path, f"train.init_from={trained}", "train.eval_every=2"))
    model = tiny_model()
    Decoder(model).generate([[1]], Sampling(2))
    block_scores(model, [[1, 2]], 1)
    assert modes == {(True, True), (False, False)} and model.training


def test_an_in_place_hook_in_token_by_token_training():
    gradients = []
    for scale in (torch.Tensor.mul, torch.Tensor.mul_):
        model = tiny_model(**LAYOUTS["lckv"])
        model.model.layers[1].register_forward_pre_hook(lambda _, x, f=scale: (f(x[0], 2), *x[1:]))
        model(IDS, sequential=True, targets=IDS)[0].backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_decoding_leaves_each_module_in_its_mode():
    model = tiny_model()
    model.model.layers[1].eval()
    before = [module.training for module in model.modules()]
    Decoder(model).generate([[1]], Sampling(2))
    assert [module.training for module in model.modules()] == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pruned_and_wrapped_embedding(dtype):
    models = [tiny_model().to(dtype), tiny_model().to(dtype).float()]
    for model in models:
        prune.custom_from_mask(
            model.model.embed_tokens, "weight", torch.arange(32).expand(12, 32) % 2
        )
        model.model.embed_tokens = nn.Sequential(model.model.embed_tokens, nn.Tanh())
    tuned, plain = (Decoder(tune(m, k)) for m, k in zip(models, ("auto", "torch"), strict=True))
    assert tuned.generate([[1]], Sampling(9))[0].ids == plain.generate([[1]], Sampling(9))[0].ids


def test_a_users_scalar_and_buffer_resume(corpus, trained, tmp_path, monkeypatch):
    build, forward = MLP.__init__, MLP.forward

    def with_state(self, *args):
        build(self, *args)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("calls", torch.tensor(0))

    def counted(self, x):
        self.calls += self.training
        return self.gain * forward(self, x)

    monkeypatch.setattr(MLP, "__init__", with_state)
    monkeypatch.setattr(MLP, "forward", counted)
    for steps in (2, 5):
        train.main(
            train_args(corpus, tmp_path, f"data.tokenizer={trained}", f"train.steps={steps}")
        )
    mlp = load_model(tmp_path).model.layers[0].mlp
    assert mlp.calls == 5 and mlp.gain != 1


@pytest.mark.parametrize("extra", ["nothing", "a gradient hook", "an earlier activation"])
def test_the_chunked_loss_gives_the_plain_ones_gradients(extra, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK_LOGITS, "cpu", 2 * 3 * 12)
    results, widths = [], []
    for fast in (frozenset(), frozenset({"chunked_loss"})):
        model, seen = tiny_model(tie_word_embeddings=True), []
        model.ops.use(fast)
        model.lm_head.register_forward_hook(lambda _, x, out: widths.append(out.shape[1]))
        if extra == "a gradient hook":
            model.lm_head.weight.register_hook(lambda gradient: gradient / 2)
        elif extra == "an earlier activation":
            model.model.layers[0].register_forward_hook(lambda _, x, y, s=seen: s.append(y[0]))
            model.lm_head.register_forward_hook(lambda _, x, y, s=seen: y * s[0].std())
        (3 * model(IDS[:, :-1], targets=IDS[:, 1:])[0]).backward()
        results.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert widths == ([7, 3, 7] if extra == "a gradient hook" else [7, 3, 3, 1])


def test_a_reference_replaced_at_run_time_is_what_runs(monkeypatch):
    def smoothed(head, hidden, targets, vocab_size):
        return F.cross_entropy(head(hidden).mT, targets, label_smoothing=0.5)

    monkeypatch.setattr(cross_entropy, "head_loss", smoothed)
    model = tune(tiny_model(**LAYOUTS["cla"]), "chunked_loss")
    wanted = F.cross_entropy(model(IDS).mT, IDS, label_smoothing=0.5)
    torch.testing.assert_close(model(IDS, targets=IDS)[0], wanted)
