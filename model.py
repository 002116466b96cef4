"""A Llama whose layers may share keys and values.

This file says what is computed. Training, evaluation and every decode mode run these same lines.

Each layer reads the K/V of one layer, its *source*. A layer that is someone's source is a
*producer*, and only producers compute K/V. In a standard Llama, every layer is its own source.
A layer whose source lies above it sees only earlier tokens, so one token at a time there is no
cycle. To take many tokens at once, the layers from such a reader up to its source, a *span*, are
run several times, and each *pass* reads the K/V of the pass before. With the sources 0, 2, 2, 3,
for example, layers 0, 2 and 3 are producers, and layers 1 and 2 are a span.

Two objects reach every layer. `ops` (kernels/ops.py) holds the fastest implementation of each
operation. `rows` (nanolook/rows.py) describes the rows of x, one for each token of this call. It
hides all that differs between training and decoding: the tokens' positions, their attention mask,
where their K/V are written, which of them need logits, and how many passes a span takes.

Shapes: B sequences, T tokens, C hidden size, H heads, D head size, V vocabulary.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: F401 (for your edits)
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanolook.config import ModelConfig
from nanolook.default_init import has_default, tracking_init
from nanolook.kernels.cross_entropy import SoftTargets
from nanolook.kernels.kv import KV
from nanolook.kernels.ops import Ops
from nanolook.kernels.quantized_weight import Quantized
from nanolook.layout import Role
from nanolook.losses import kv_loss, layer_losses, residual_loss, trace_for
from nanolook.rows import FINAL, Rows, Text, Trace


class Linear(nn.Linear):
    """Its weight holds floats or, with `--weights`, is `Quantized` (kernels/quantized.py)."""

    def __init__(self, inputs: int, outputs: int, bias: bool, ops: Ops) -> None:
        super().__init__(inputs, outputs, bias)
        self.ops = ops

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        bits = f", int{self.weight.bits}" if isinstance(self.weight, Quantized) else ""
        return super().extra_repr() + bits


class Embedding(nn.Embedding):
    def __init__(self, tokens: int, width: int, ops: Ops) -> None:
        super().__init__(tokens, width)
        self.ops = ops

    def forward(self, ids: Tensor) -> Tensor:
        in_integers = isinstance(self.weight, Quantized) and self.max_norm is None
        look_up = partial(self.ops.quantized_embedding, weight=self.weight)
        return look_up(ids) if in_integers else super().forward(ids)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig, ops: Ops, size: int | None = None) -> None:
        super().__init__()
        self.ops = ops
        self.eps = config.rms_norm_eps
        self.weight = nn.Parameter(torch.ones(size or config.hidden_size))

    def forward(self, x: Tensor, delta: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns norm(x + delta) and x + delta, since one kernel does the residual add too."""
        return self.ops.rms_norm(x, self.weight, self.eps, delta)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        linear = partial(Linear, bias=config.mlp_bias, ops=ops)
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate_proj(x)
        up = self.up_proj(x)
        return self.down_proj(self.ops.swiglu(gate, up))


def _qk_norm(heads: Tensor, norm: RMSNorm | None) -> Tensor:
    if norm is None:
        return heads
    normed, _ = norm(heads.to(norm.weight.dtype))  # under autocast, heads have fewer bits
    return normed.to(heads.dtype)


class Attention(nn.Module):
    """Attention for every layout. `role` says whose K/V it reads, and whether it is a producer."""

    def __init__(self, config: ModelConfig, role: Role, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.role = role
        self.head_size = config.head_size
        linear = partial(Linear, bias=config.qkv_bias, ops=ops)
        width = config.num_attention_heads * config.head_size
        self.q_proj = linear(config.hidden_size, width)
        if role.produces:
            self.k_proj = linear(config.hidden_size, config.kv_heads * config.head_size)
            self.v_proj = linear(config.hidden_size, config.kv_heads * config.head_size)
        self.o_proj = linear(width, config.hidden_size, bias=config.attention_bias)
        self.q_norm = self.k_norm = None
        if config.qk_norm:
            self.q_norm = RMSNorm(config, ops, config.head_size)
            self.k_norm = RMSNorm(config, ops, config.head_size) if role.produces else None

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))  # [B, T, H, D]

    def kv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        k = _qk_norm(self.heads(self.k_proj(x)), self.k_norm)
        v = self.heads(self.v_proj(x))
        return k, v

    def rotate(self, x: Tensor, rows: Rows) -> Tensor:
        """RoPE, for queries and keys alike. The angles come from `rotation` in kernels/rope.py."""
        return self.ops.rope(x, rows.cos_sin)

    def attend(self, q: Tensor, source: KV, rows: Rows) -> Tensor:
        """softmax(q keys / sqrt(D)) values, over the keys that the mask lets each token see."""
        mask = rows.mask(self.role)
        # StreamingLLM scores the first tokens, its sinks, as if evicted tokens had never been.
        sink_rows = rows.for_sinks(self.role)
        q_sink = self.rotate(q, sink_rows) if sink_rows else None
        return self.ops.attend(self.rotate(q, rows), source, mask, q_sink)  # [B, T, H, D]

    def forward(self, x: Tensor, rows: Rows, source: KV | None) -> tuple[Tensor, KV | None]:
        """Returns the output [B, T, C] and this layer's own K/V, if it computed them."""
        own = None
        if self.role.produces and not rows.kv_written:
            k, v = self.kv(x)
            own = rows.write(self.role, self.rotate(k, rows), v)  # with the earlier tokens' K/V
            source = own if self.role.reads_itself else source
        if rows.kv_only:
            return torch.zeros_like(x), own
        q = _qk_norm(self.heads(self.q_proj(x)), self.q_norm)
        # With no cache, the first pass over a span has no K/V to read yet.
        out = torch.zeros_like(q) if source is None else self.attend(q, source, rows)
        return self.o_proj(out.flatten(2)), own


class Block(nn.Module):
    def __init__(self, config: ModelConfig, role: Role, ops: Ops) -> None:
        super().__init__()
        self.role = role
        self.input_layernorm = RMSNorm(config, ops)
        self.self_attn = Attention(config, role, ops)
        self.post_attention_layernorm = RMSNorm(config, ops)
        self.mlp = MLP(config, ops)

    def forward(self, x: Tensor, rows: Rows, source: KV | None) -> tuple[Tensor, KV | None]:
        normed, _ = self.input_layernorm(x)
        attended, own = self.self_attn(normed, rows, source)
        if rows.kv_only:  # the caller needs only the K/V, and ignores the output
            return attended, own
        normed, x = self.post_attention_layernorm(x, attended)  # x is now x + attended
        return x + self.mlp(normed), own


class Stack(nn.Module):
    """From tokens to final hidden states: the loop over layers."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.config = config
        self.ops = ops
        self.layout = config.layout
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, ops)
        self.layers: Any = nn.ModuleList(Block(config, role, ops) for role in self.layout.roles)
        self.norm = RMSNorm(config, ops)
        self.recompute = False  # activation checkpointing

    def forward(self, ids: Tensor, rows: Rows) -> Tensor:
        """The hidden states [B, T, C] of the tokens that go through every layer."""
        x = self.embed_tokens(ids)
        kv = dict(rows.kv)  # each producer's latest K/V, by layer number
        for stage in self.layout.stages:  # a range of layers: a single one, or a span
            top = stage[-1]
            if len(stage) > 1:
                x = self.span(stage, x, rows, kv)
            if top == self.layout.producers[-1] and rows.needing_logits is not None:
                # In decoding, some tokens are needed only for their K/V, and those end here.
                self.write_kv(top, x, rows, kv)
                x = rows.pick(x)
                rows = rows.needing_logits  # for these rows, kv_written is true
                if x.numel() == 0:  # as in the middle of a long prompt
                    return x
            x = self.layer(top, x, rows, kv)
        x, _ = self.norm(x)
        return x

    def layer(self, i: int, x: Tensor, rows: Rows, kv: dict[int, KV]) -> Tensor:
        """Runs layer i on its source's K/V, and puts its own K/V in `kv`."""
        block = self.layers[i]
        if self.recompute and torch.is_grad_enabled():
            block = partial(checkpoint, block, use_reentrant=False)
        x, own = block(x, rows, kv.get(self.layout.roles[i].source))
        if own is not None:
            kv[i] = own
        rows.record(i, x)
        return x

    def write_kv(self, i: int, x: Tensor, rows: Rows, kv: dict[int, KV]) -> None:
        """Runs layer i only as far as its K/V, on a copy, since a user's hook may change x."""
        self.layer(i, x.clone(), rows.for_kv(), kv)

    def span(self, span: range, x: Tensor, rows: Rows, kv: dict[int, KV]) -> Tensor:
        """Repeats passes over a span, each from the same x. Returns its top layer's input."""
        _, backward_passes = self.config.passes  # the passes before these have no gradient
        backward_passes = backward_passes if torch.is_grad_enabled() else 0
        for remaining in rows.countdown(span):  # the last pass gets 1
            previous = dict(kv)
            with torch.set_grad_enabled(remaining <= backward_passes):
                top_inputs = self.one_pass(span, x, rows, kv)
            if remaining == backward_passes + 1:
                # Autocast must not reuse weights that it cast under no_grad: they get no gradient.
                torch.clear_autocast_cache()
        # The train_kv loss compares the K/V before and after the last pass.
        rows.trace.record_last_passes(self.layout.read_from_below[span], previous, kv)
        return self.ops.interleave(top_inputs)

    def one_pass(self, span: range, x: Tensor, rows: Rows, kv: dict[int, KV]) -> list[Tensor]:
        """Runs a span as far as its top layer's K/V. Returns that layer's input for each group.

        The tokens go in interleaved groups: group n is tokens n, n + groups, and so on. Each group
        reads the K/V that the groups before it have just written, so more groups need fewer
        passes. With one group for each token, a single pass is exact.
        """
        top_inputs = []
        for number in range(rows.groups):
            group, hidden = rows.group(number, x, kv)  # its rows, and a copy of its part of x
            for i in span[:-1]:
                hidden = self.layer(i, hidden, group, kv)
            self.write_kv(span[-1], hidden, group, kv)
            top_inputs.append(hidden)
        return top_inputs


class Llama(nn.Module):
    @tracking_init()
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.ops = Ops()  # plain PyTorch, until Ops.use() turns kernels on
        self.model = Stack(config, self.ops)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False, ops=self.ops)
        for module in self.modules():  # what a module's own __init__ has initialised is kept
            if isinstance(module, nn.Linear | nn.Embedding) and has_default(module, "weight"):
                nn.init.normal_(module.weight, std=config.initializer_range)
            if isinstance(module, nn.Linear) and has_default(module, "bias"):
                nn.init.zeros_(module.bias)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self,
        ids: Tensor,
        sequential: bool | None = None,
        targets: Tensor | SoftTargets | None = None,
        rows: Rows | None = None,
    ) -> Any:
        """The logits [B, T, V] of ids [B, T], or with targets, what `loss` returns.

        The ids are whole texts, unless the decoder gives `rows` to say that they follow a cache.
        For whole texts, `sequential` (default: the config's) takes spans token by token.
        """
        rows = rows or Text.of(ids, self.config, self.ops, sequential, trace_for(targets))
        hidden = self.model(ids, rows)
        rows.record(FINAL, hidden)
        if targets is None:
            return self.logits(rows.for_logits(hidden))
        return self.loss(hidden, targets, rows.trace)

    def logits(self, hidden: Tensor) -> Tensor:
        """The losses call this on a few tokens at a time, so as never to hold all the logits."""
        return self.lm_head(hidden)

    def loss(
        self, hidden: Tensor, targets: Tensor | SoftTargets, trace: Trace
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss, and extra losses by name. Training minimises their sum, and logs each.

        For next tokens as targets, the loss is the cross-entropy. For what `teach` returns, it is
        the KL from the teacher.
        """
        vocab_size = self.config.vocab_size
        extra = layer_losses(trace)  # what layers gave to rows.add_loss; add your own to it here
        if self.config.train_kv:  # K/V that have not converged over the passes
            extra["kv_loss"] = kv_loss(trace)
        if isinstance(targets, Tensor):
            return self.ops.head_loss(self.logits, hidden, targets, vocab_size), extra
        if trace.outputs:  # layer outputs that differ from the teacher's
            extra["residual_loss"] = residual_loss(trace, targets)
        return self.ops.head_kl(self.logits, targets.select(hidden), targets, vocab_size), extra

    @torch.no_grad()
    def teach(self, ids: Tensor, residual_weight: float = 0.0) -> SoftTargets:
        """This model's predictions for ids [B, T], as targets for distilling another model."""
        trace = Trace(range(len(self.model.layers)) if residual_weight else ())
        hidden = self.model(ids, Text.of(ids, self.config, self.ops, trace=trace))
        return SoftTargets(self.logits, hidden, trace.outputs, residual_weight)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switches to eval mode, and afterwards gives each module its own mode back."""
        modes = {module: module.training for module in self.modules()} if self.training else {}
        try:
            if modes:
                self.eval()
            yield
        finally:
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations."""
        return next(self.model.parameters()).dtype
