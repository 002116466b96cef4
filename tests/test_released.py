"""Programs written against an earlier release keep working, in that release's spelling."""

import importlib
import re
from pkgutil import resolve_name

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, ROOT, tiny_model

from nanolook import model as modules
from nanolook.aliases import ALIASES

IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])


def test_every_old_name_is_the_very_thing_that_it_stands_for():
    for old, new in ALIASES.items():
        if not old.endswith("*"):
            assert resolve_name(f"nanolook.{old}") is resolve_name(f"nanolook.{new}")
    assert importlib.import_module("nanolook.decode").__spec__.name == "nanolook.decoding.decode"
    with pytest.raises(AttributeError, match="no_such_name"):
        resolve_name("nanolook.model:no_such_name")


def test_the_source_and_the_manual_use_no_old_path():
    moved = "|".join(old for old in ALIASES if ":" not in old)
    for pattern in (
        "*.py",
        "*.md",
        "docs/*.md",
        "examples/*.py",
        "kernels/*.py",
        "nanolook/**/*.py",
    ):
        for path in ROOT.glob(pattern):
            assert not re.search(rf"nanolook(\.| import )({moved})\b", path.read_text("utf-8")), (
                path
            )


def test_the_released_manuals_example(trained):
    program = f"""
from nanolook.checkpoint import load_model
from nanolook.decode import Decoder
from nanolook.hub import find_folder
from nanolook.lookahead import Lookahead
from nanolook.sampling import Sampling
from nanolook.tokenizer import load_tokenizer
from nanolook.tuning import tune

folder = find_folder({str(trained)!r})
decoder = Decoder(tune(load_model(folder)), load_tokenizer(folder), Lookahead(W=5, N=4, G=5))
tokens = list(decoder.stream("Once upon a time", Sampling(max_new_tokens=9, eos=())))
"""
    exec(program, found := {})
    assert len(found["tokens"]) == 9


class ReleasedAttention(modules.Attention):
    def forward(self, x, rows, source, produce):
        own = None
        if produce:
            q, k, v = self.qkv(x)
            own = rows.store(self.role, k, v)
            source = own if self.role.reads_itself else source
        else:
            q = self.heads(self.q_proj(x))
        if hasattr(rows, "trims") and rows.trims(self.role):
            out = rows.wanted_only.attend(self.role, rows.pick(q), source)
            return rows.spread(self.o_proj(out.flatten(2))), own
        return self.o_proj(rows.attend(self.role, q, source).flatten(2)), own


@pytest.mark.parametrize("layout", ["standard", "lckv"])
def test_a_subclass_that_uses_the_released_methods(layout, monkeypatch):
    from nanolook.kvcache import Streaming
    from nanolook.lookahead import Lookahead

    Decoder = resolve_name("nanolook.decode:Decoder")
    Sampling = resolve_name("nanolook.sampling:Sampling")

    def results():
        model = tiny_model(**LAYOUTS[layout])
        decoder = Decoder(model, None, Lookahead(trim=3), streaming=Streaming(2, 5))
        (done,) = decoder.generate(IDS.tolist(), Sampling(20, temperature=1.0))
        return model(IDS), done.ids, done.steps

    wanted = results()
    monkeypatch.setattr(modules, "Attention", ReleasedAttention)
    torch.testing.assert_close(results(), wanted)


def test_the_released_parts_of_auto():
    from nanolook import drafting, evidence, pacing
    from nanolook.draft import Prediction, Tree

    table = evidence.Table(limit=1, memory=2)
    for token in (4, 5):
        table.add("key", {token: 1.0})
    assert table.entries["key"] == (2, {4: 0.5, 5: 0.5})
    assert evidence.chances([([0.0, 0.0, 0.0], {4: 1.0})]) == ({4: 0.5}, 0.5)
    assert pacing.Pacer().should_rest(1)

    drafter, tree = drafting.Adaptive(), Tree(1)
    drafter.start([1])
    drafter.remember((1,), Prediction([7, 8], [0.9, 0.1]))
    chances, miss = drafter.expect((1,), True)
    assert chances[7] > chances[8] and miss > 0
    for _ in range(4):
        drafter.timed(1.0, 1)
    drafter.growth = drafting.Growth(drafter, (1,), 9)
    assert drafter.best_shape([drafter.growth]) == pacing.Shape(1, 3)
    drafter.fill(tree, 3, [1])
    assert tree.tokens == [1, 7, 8]


def test_a_subclass_of_the_released_auto_is_heard_and_given_dictionaries():
    from nanolook.decode import Decoder
    from nanolook.drafting import Adaptive
    from nanolook.sampling import Sampling

    class Deaf(Adaptive):
        def expect(self, context, root):
            return {}, 1.0

        def observe(self, text, tree, predicted):
            super().observe(text, tree, predicted | {})
            assert isinstance(predicted, dict) and len(predicted) == len(tree.wanted)

    plain, usual, deaf = (
        Decoder(tiny_model(), None, drafter).generate(IDS.tolist(), Sampling(30))[0]
        for drafter in (None, Adaptive(4), Deaf(4))
    )
    assert plain.ids == usual.ids == deaf.ids and usual.steps < deaf.steps == plain.steps


def test_the_retired_kernels():
    from nanolook.kernels import cross_entropy, linear, rmsnorm, rope

    model = tiny_model()
    x, weight = torch.randn(1, 8, 32), model.lm_head.weight
    loss = F.cross_entropy(F.linear(x, weight).mT, IDS)
    for function in (cross_entropy.cross_entropy, cross_entropy.cross_entropy_chunked):
        torch.testing.assert_close(function(x, weight, IDS), loss)
    torch.testing.assert_close(model.ops.cross_entropy(x, weight, IDS), loss)
    total, _, dweight = cross_entropy.summed_loss(x[0], weight, IDS[0], False, True)
    torch.testing.assert_close([total, dweight], [8 * loss, *torch.autograd.grad(8 * loss, weight)])
    torch.testing.assert_close(linear.pack(weight.data, None)(x), F.linear(x, weight))
    torch.testing.assert_close(rmsnorm.lean(x[0, 0], 0.1)(x)[0], F.rms_norm(x, [32], x[0, 0], 0.1))

    k, turn = x.view(1, 8, 4, 8), rope.rotation(IDS, model.config)
    cache, slots = torch.zeros(2, 1, 4, 8, 8), torch.arange(8).view(1, 8, 1, 1).expand(k.shape)
    model.ops.rope_store(k, k, turn, *cache, slots)
    torch.testing.assert_close(list(cache.transpose(2, 3)), [rope.rope(k, turn), k])

    def paired(heads):
        return rope.pair_up(heads.movedim(3, 0), 8).movedim(0, 3).contiguous()

    found = rope.rope_paired(paired(k), rope.rotation_paired(IDS, model.config))
    torch.testing.assert_close(found, paired(rope.rope(k, turn)))
