"""Interleaved passes, prompts that enter together, and the 16-bit cache."""

import json
import math
import random
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, carrying, naive_logits, tiny_model
from internals import Stepper

from nanolook.checkpoint import load_model, save_checkpoint
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.drafters.draft import Drafter
from nanolook.kvcache import Streaming
from nanolook.model import Attention, Llama, Stack

CYCLIC = {
    "lckv": LAYOUTS["lckv"],
    "sliding": LAYOUTS["sliding"],
    "two spans": {"sharing": "index", "layer_types": "1_1_3_3"},
    "a producer inside": {"sharing": "index", "layer_types": "3_1_1_3"},
    "a top that reads below": {"sharing": "index", "layer_types": "0_3_3_0"},
}
IDS = random.Random(0).choices(range(12), k=29)
close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)
every_cyclic = pytest.mark.parametrize("layout", CYCLIC.values(), ids=CYCLIC)


@torch.inference_mode()
def fed(model, texts, prefill, streaming=None, all_logits=True):
    """Each text's logits, from a cache that an earlier run has left full."""
    stepper = Stepper(model, 1, streaming, prefill).start(max(map(len, texts)), len(texts))
    for stored in stepper.cache.storage.values():
        stored.normal_()
    found = stepper.feed(*texts, all_logits=all_logits)
    assert stepper.lengths == list(map(len, texts)) and not stepper.obstacle
    return found


@pytest.mark.one_in(3)
@every_cyclic
@pytest.mark.parametrize(("groups", "passes"), [(1, 3), (2, 2), (3, 1), (4, 3)])
def test_each_pass_makes_one_token_of_each_group_exact(layout, groups, passes):
    model = tiny_model(pass_groups=groups, forward_passes=passes - 1, backward_passes=1, **layout)
    trained_on = model(torch.tensor([IDS]))[0].detach()
    exact = (trained_on - naive_logits(model, IDS)).abs().amax(1) < 1e-4
    assert exact.cumprod(0).sum() == groups * passes
    for kernels in ("torch", "auto"):
        (prompt,) = fed(tune(model, kernels), [IDS], Prefill(groups=groups, passes=passes))
        close(prompt, trained_on)


@every_cyclic
@pytest.mark.parametrize("recompute", [False, True])
def test_converged_groups_have_the_token_by_token_gradient(layout, recompute):
    model = tiny_model(pass_groups=4, forward_passes=0, backward_passes=3, **layout)
    model.model.recompute = recompute
    ids = torch.tensor([IDS[:12], IDS[12:24]])
    losses = [model(ids[:, :-1], sequential, ids[:, 1:])[0] for sequential in (False, True)]
    close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))


def kl(found, wanted):
    found, wanted = found.double().log_softmax(1), wanted.double().log_softmax(1)
    return F.kl_div(found, wanted, reduction="batchmean", log_target=True)


@pytest.mark.one_in(2)
@every_cyclic
@pytest.mark.parametrize(("size", "groups"), [(0.05, 1), (0.15, 1), (0.15, None)])
def test_by_default_a_prompt_is_as_good_as_token_by_token(layout, size, groups):
    """The larger the weights, the slower the passes converge."""
    model = tiny_model(initializer_range=size, forward_passes=0, **layout)
    text = random.Random(1).choices(range(12), k=80)
    wanted = naive_logits(model, text)
    prefill = Prefill(chunk=40, groups=groups)
    assert kl(fed(model, [text], prefill, all_logits=False)[0], wanted[-1:]) < 1e-5
    assert kl(fed(tune(model), [text], prefill)[0], wanted) < 1e-5  # its second chunk is replayed


@every_cyclic
@pytest.mark.parametrize("all_logits", [False, True])
def test_passes_that_do_not_converge_give_way_to_token_by_token(layout, all_logits):
    model = tune(tiny_model(initializer_range=1.0, **layout))
    texts = [IDS * 3, IDS[::-1] * 2]
    wanted = fed(model, texts, Prefill(sequential=True), all_logits=all_logits)
    found = fed(model, texts, Prefill(groups=1, tolerance=1e-9), all_logits=all_logits)
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_rounding_does_not_keep_the_passes_going(dtype, kernels):
    deep = {"num_hidden_layers": 12, "layer_types": "sandwich-top-2", "initializer_range": 0.035}
    model, calls = tune(tiny_model(vocab_size=999, **deep).to(dtype), kernels), []
    model.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
    Stepper(model, prefill=Prefill(groups=1)).read(range(200))
    assert 2 < len(calls) <= 16  # and not one more for each token


def test_one_group_and_a_fixed_count_are_the_passes_of_training():
    model = tiny_model(**LAYOUTS["lckv"])
    close(fed(model, [IDS], Prefill(groups=1, passes=9))[0], model(torch.tensor([IDS]))[0].detach())


@pytest.mark.one_in(3)
@every_cyclic
@pytest.mark.parametrize("size", [0.1, 0.3])
def test_converging_prompts_share_replayed_calls_and_end_at_their_own_pass(layout, size):
    draw = random.Random(str(layout))
    model = tune(tiny_model(initializer_range=size, **layout))
    texts = [[1] * 40, [2, 3] * 3, *(draw.choices(range(12), k=k) for k in (40, 37, 32, 12))]
    prefill = Prefill(chunk=40, groups=2, tolerance=0.02)
    alone = [fed(model, [text], prefill, all_logits=False)[0] for text in texts]
    stepper = Stepper(model, prefill=prefill)
    for turn in range(2):
        together = stepper.start(40, 4).feed(*texts[turn * 2 :][:4])
        assert all(map(torch.equal, together, alone[turn * 2 :]))
    loops = [each for each in stepper.recordings.values() if len(each.parts) > 1]
    assert len(loops) == 1 and len(loops[0].logits) == 4


def test_a_pass_that_overflows_gives_way_to_token_by_token(monkeypatch):
    def one_pass(self, span, x, rows, kv):
        return original(self, span, x * (math.nan if x.shape[1] > 1 else 1), rows, kv)

    model, original = tiny_model(**LAYOUTS["lckv"]), Stack.one_pass
    monkeypatch.setattr(Stack, "one_pass", one_pass)
    close(fed(model, [IDS[:6]], Prefill(groups=1))[0], naive_logits(model, IDS[:6]).float())


def test_an_edit_that_counts_passes_sees_them_all(monkeypatch):
    def one_pass(self, *args):
        self.count = getattr(self, "count", 0) + 1
        return original(self, *args)

    original = Stack.one_pass
    monkeypatch.setattr(Stack, "one_pass", one_pass)
    models = [tune(tiny_model(**LAYOUTS["lckv"]), kernels) for kernels in ("auto", "torch")]
    for model in models:
        Stepper(model).read(IDS * 3)
    assert models[0].model.count == models[1].model.count > 2


def test_a_cache_that_is_replaced_is_freed_at_once():
    stepper = Stepper(tune(tiny_model(**LAYOUTS["lckv"])))
    stepper.read(IDS * 2)
    old = weakref.ref(stepper.cache)
    stepper.start(200)
    assert old() is None


def test_an_edit_that_reads_a_number_after_the_passes(monkeypatch):
    def logits(self, hidden):
        assert math.isfinite(hidden.sum().item())
        return original(self, hidden)

    original = Llama.logits
    monkeypatch.setattr(Llama, "logits", logits)
    prefill = Prefill(chunk=len(IDS), groups=2)
    plain = Stepper(tiny_model(**LAYOUTS["lckv"]), prefill=prefill)
    stepper = Stepper(tune(tiny_model(**LAYOUTS["lckv"])), prefill=prefill)
    for turn in range(4):
        text = IDS[turn:] + IDS[:turn]
        close(stepper.read(text), plain.read(text))
    assert "depends on a tensor's numbers" in stepper.obstacle


def test_an_edit_that_links_the_passes_is_not_replayed_as_a_loop(monkeypatch):
    monkeypatch.setattr(Stack, "one_pass", carrying(Stack.one_pass))
    prefill = Prefill(chunk=len(IDS), groups=2)
    wanted = Stepper(tiny_model(**LAYOUTS["lckv"]), prefill=prefill).read(IDS)
    stepper = Stepper(tune(tiny_model(**LAYOUTS["lckv"])), prefill=prefill)
    for _ in range(2):
        close(stepper.read(IDS), wanted)
    assert "from one pass to the next" in stepper.obstacle


@pytest.mark.one_in(3)
@pytest.mark.parametrize("layout", (LAYOUTS | CYCLIC).values(), ids=LAYOUTS | CYCLIC)
def test_a_prompts_logits_do_not_depend_on_its_batch(layout):
    draw = random.Random(str(layout))
    model = tune(tiny_model(**layout).bfloat16())
    settings = [
        Prefill(),
        Prefill(chunk=16, groups=3, passes=2),
        Prefill(chunk=7, groups=1, passes=2),
        Prefill(sequential=True),
        Prefill(groups=2, tolerance=0.3),
        Prefill(groups=2, tolerance=9.0),
    ]
    for prefill in settings:
        lengths = [1, 6, 7, 16, draw.randrange(25, 40)]  # three groups in two passes make 6 exact
        texts = [draw.choices(range(12), k=length) for length in draw.sample(lengths, 5)]
        how = prefill, draw.choice([None, Streaming(2, 6)]), draw.random() < 0.5
        for text, together in zip(texts, fed(model, texts, *how), strict=True):
            assert together.equal(fed(model, [text], *how)[0]), how


@pytest.mark.parametrize("name", ["standard", "lckv"])
@pytest.mark.parametrize(
    ("lengths", "shapes"),
    [
        ([3, 30, 1, 11], [(3, 30), (1, 1)]),  # the last would bring too much padding
        ([9, 30, 17], [(3, 30)]),
        ([260, 256, 300, 280, 256], [(4, 256), (1, 256), (3, 44)]),
    ],
)
def test_prompts_of_different_lengths_share_calls(name, lengths, shapes):
    model, calls = tiny_model(max_position_embeddings=512, **LAYOUTS[name]), []
    prompts = [(IDS * 11)[i : i + length] for i, length in enumerate(lengths)]
    alone = Decoder(model).generate(prompts, Sampling(1))
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: calls.append(ids[0].shape))
    together = Decoder(model, batch_size=8).generate(prompts, Sampling(1))
    assert calls == shapes and [each.ids for each in together] == [each.ids for each in alone]


def test_each_guesser_hears_of_its_own_prompt():
    model, heard = tune(tiny_model()), {1: {}, 3: {}}
    for batch, found in heard.items():
        drafter = Drafter()
        drafter.prompt_top_k = 2
        drafter.observe_prompt = lambda text, predicted, to=found: to.update({len(text): predicted})
        Decoder(model, None, drafter, batch).generate([IDS[:4], IDS, IDS[:9]], Sampling(1))
    assert heard[1] == heard[3] and [len(heard[3][n + 1]) for n in (4, 9, 29)] == [4, 9, 29]


def test_groups_are_stored_only_where_they_are_set(tmp_path):
    config = tiny_model(**LAYOUTS["lckv"]).config
    for groups in (1, 4):
        model = tiny_model(pass_groups=groups, **LAYOUTS["lckv"])
        save_checkpoint(tmp_path, replace(config, pass_groups=groups), model.state_dict())
        assert ("pass_groups" in json.loads((tmp_path / "config.json").read_text())) == (groups > 1)
        assert load_model(tmp_path).config.pass_groups == groups


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["standard", "lckv"])
def test_a_16_bit_model_has_a_16_bit_cache(dtype, name):
    model = tune(tiny_model(**LAYOUTS[name]).to(dtype))
    wide = tune(tiny_model(**LAYOUTS[name]).to(dtype).float())
    caches = []
    for each in (model, wide):
        decoder = Decoder(each)
        decoder.generate([IDS], Sampling(2))
        caches.append(Stepper.of(decoder))
    assert 2 * caches[0].nbytes == caches[1].nbytes and caches[0].cache.kv[0][0].dtype == dtype
    (found,) = fed(model, [IDS], Prefill(sequential=True))
    wanted = naive_logits(wide, IDS)
    assert (found - wanted).norm() / wanted.norm() < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("edit", ["attend", "forward", "operation"])
def test_attention_of_ones_own_gets_keys_like_its_queries(edit, monkeypatch):
    decoder, seen = Decoder(tune(tiny_model().bfloat16())), set()
    decoder.generate([IDS], Sampling(2))
    attend, attention = Attention.attend, decoder.model.ops.attention

    def look(kv):
        seen.update(each.dtype for each in kv)

    if edit == "attend":
        monkeypatch.setattr(
            Attention, "attend", lambda self, q, kv, rows: look(kv) or attend(self, q, kv, rows)
        )
    elif edit == "forward":
        one = decoder.model.model.layers[1].self_attn
        one.forward = lambda *args: look(args[2]) or Attention.forward(one, *args)
    else:
        decoder.model.ops.attention = lambda *args: look(args[1]) or attention(*args)
    decoder.generate([IDS], Sampling(2))
    assert seen == {torch.float32}
