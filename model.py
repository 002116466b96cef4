"""A Llama whose layers may share keys and values.

This file says what is computed, each thing once: training, evaluation and every decode mode run
these same lines. `ops` says how (kernels/), and `rows` says where the tokens stand and what they
may see. docs/changing-the-model.md walks through an edit.

Shapes: B sequences, T new tokens, C hidden size, H heads, D head size, V vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanolook.config import ModelConfig
from nanolook.kernels.cross_entropy import SoftTargets
from nanolook.kernels.ops import Ops
from nanolook.kvcache import KV, Step
from nanolook.layout import Role
from nanolook.residuals import residual_loss
from nanolook.rows import Rows, Text


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool, ops: Ops) -> None:
        super().__init__(inputs, outputs, bias)
        self.ops = ops

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig, ops: Ops, size: int | None = None) -> None:
        super().__init__()
        self.ops = ops
        self.eps = config.rms_norm_eps
        self.weight = nn.Parameter(torch.ones(size or config.hidden_size))

    def forward(self, x: Tensor, delta: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """norm(x + delta) and x + delta: one kernel does the residual add too."""
        return self.ops.rms_norm(x, self.weight, self.eps, delta)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        linear = partial(Linear, bias=config.mlp_bias, ops=ops)
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def gate_up(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.gate_proj(x), self.up_proj(x)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x)
        return self.down_proj(self.ops.swiglu(gate, up))


def _normed(heads: Tensor, norm: RMSNorm | None) -> Tensor:
    if norm is None:
        return heads
    normed, _ = norm(heads.to(norm.weight.dtype))  # under autocast, heads have fewer bits
    return normed.to(heads.dtype)


class Attention(nn.Module):
    """Attention for every layout. `role` says whose K/V it reads."""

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
        k = _normed(self.heads(self.k_proj(x)), self.k_norm)
        v = self.heads(self.v_proj(x))
        return k, v

    def rotate(self, x: Tensor, rows: Rows) -> Tensor:
        """RoPE, for queries and keys alike. The angles are `rotation`, in kernels/rope.py."""
        return self.ops.rope(x, rows.cos_sin)

    def attend(self, q: Tensor, source: KV, rows: Rows) -> Tensor:
        """softmax(q keys / sqrt(D)) values, over the keys that the mask lets each row see."""
        keys, values = source  # [B, KV heads, S, D]: of earlier tokens, and of these
        mask = rows.mask(self.role, keys)
        near = rows.near_sinks(self.role)  # in a stream, queries meet the sinks from nearer by
        q_sink = self.rotate(q, near) if near else None
        return self.ops.attend(self.rotate(q, rows), keys, values, mask, q_sink)  # [B, T, H, D]

    def forward(
        self, x: Tensor, rows: Rows, source: KV | None, produce: bool
    ) -> tuple[Tensor, KV | None]:
        """The output [B, T, C], and this layer's own K/V if asked to produce them."""
        own = None
        if produce:
            k, v = self.kv(x)
            own = rows.write(self.role, self.rotate(k, rows), v)
            source = own if self.role.reads_itself else source
        if rows.kv_only:
            return torch.zeros_like(x), own
        q = _normed(self.heads(self.q_proj(x)), self.q_norm)
        # A span's first pass has nothing to read yet.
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

    def forward(
        self, x: Tensor, rows: Rows, source: KV | None, produce: bool
    ) -> tuple[Tensor, KV | None]:
        normed, _ = self.input_layernorm(x)
        attended, own = self.self_attn(normed, rows, source, produce)
        if rows.kv_only:  # nobody reads this call's output
            return attended, own
        normed, x = self.post_attention_layernorm(x, attended)  # x is now x + attended
        return x + self.mlp(normed), own


class Stack(nn.Module):
    """Tokens to final hidden states: the loop over layers, spans and passes."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.config = config
        self.ops = ops
        self.layout = config.layout
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Block(config, role, ops) for role in self.layout.roles)
        self.norm = RMSNorm(config, ops)
        self.recompute = False  # activation checkpointing

    def forward(self, ids: Tensor, rows: Rows, sequential: bool = False) -> tuple[Tensor, Tensor]:
        """The wanted rows' hidden states [B, wanted, C], and the `train_kv` loss."""
        x = self.embed_tokens(ids)  # [B, T, C]
        kv = dict(rows.kv) if isinstance(rows, Step) else {}  # each producer's latest K/V
        kv_loss = x.new_zeros(())
        for stage in self.layout.stages:
            cyclic = len(stage) > 1
            if cyclic and sequential:
                assert isinstance(rows, Text)
                x = self.token_by_token(stage, x, rows, kv)
                continue
            before = self.early_passes(stage, x, rows, kv) if cyclic else {}
            if cyclic and rows.groups > 1:  # the last pass too, but its top layer takes all rows
                x = self.ops.interleave(self._pass_to_top(stage, x, rows, kv))
                stage = stage[-1:]
            for i in stage:
                has_kv = False
                if i == self.layout.producers[-1] and isinstance(rows, Step) and rows.has_unread:
                    # Every row gives its K/V. From here on, a row matters only if its logits do.
                    self.layer(i, x.clone(), rows.for_kv(), kv)  # a hook may change x in place
                    has_kv = True
                    x = rows.pick(x)  # [B, wanted, C]
                    rows = rows.wanted_only
                    if x.numel() == 0:
                        return x, kv_loss
                x = self.layer(i, x, rows, kv, produce=not has_kv)
                if isinstance(rows, Text) and rows.residuals is not None:
                    rows.residuals[i] = x.clone()  # a hook may change x in place
            if self.config.train_kv and isinstance(rows, Text):
                for i in before:
                    for new, old in zip(kv[i], before[i], strict=True):
                        kv_loss = kv_loss + F.mse_loss(new.float(), old.float())
        x, _ = self.norm(x)
        return x, kv_loss

    def layer(
        self, i: int, x: Tensor, rows: Rows, kv: dict[int, KV], produce: bool = True
    ) -> Tensor:
        """The one call of layer i. If its source lies above, `kv` holds the previous pass's K/V."""
        role = self.layout.roles[i]
        block: Callable[..., tuple[Tensor, KV | None]] = self.layers[i]
        if self.recompute and torch.is_grad_enabled():
            block = partial(checkpoint, block, use_reentrant=False)
        x, own = block(x, rows, kv.get(role.source), produce and role.produces)
        if own is not None:
            kv[i] = own
        return x

    def early_passes(self, span: range, x: Tensor, rows: Rows, kv: dict[int, KV]) -> dict[int, KV]:
        """Every pass over a span but the last. Returns the K/V that the last one starts from."""
        handed_on = self.layout.handed_on[span]
        rows.start_span([i for i in span if self.layout.roles[i].produces])
        _, backward_passes = self.config.passes
        backward_passes = backward_passes if torch.is_grad_enabled() else 0
        for remaining in range(rows.passes, 1, -1):  # this pass included
            with torch.set_grad_enabled(remaining <= backward_passes):
                self._pass_to_top(span, x, rows, kv)
            if remaining == backward_passes + 1:
                torch.clear_autocast_cache()  # weights cast without gradient would never get one
            if rows.settled(handed_on):
                break
        return {i: kv[i] for i in handed_on if i in kv}

    def _pass_to_top(self, span: range, x: Tensor, rows: Rows, kv: dict[int, KV]) -> list[Tensor]:
        """A pass, as far as the top layer's K/V. Returns that layer's input for each group.

        Group n is rows n, n + groups, and so on. It reads what the groups before it just wrote.
        """
        inputs = []
        for number in range(rows.groups):
            group, hidden = rows.group(number, x, kv)  # a copy: every pass starts from the same x
            for i in span[:-1]:
                hidden = self.layer(i, hidden, group, kv)
            inputs.append(hidden.clone())  # a hook may change hidden in place
            self.layer(span[-1], hidden, group.for_kv(), kv)
        return inputs

    def token_by_token(self, span: range, x: Tensor, rows: Text, kv: dict[int, KV]) -> Tensor:
        """The exact result, which the passes approach: for one token there is no cycle."""
        outputs = []
        for position, token in enumerate(x.split(1, dim=1)):
            hidden = token.clone()  # [B, 1, C]
            row = rows.single(position, earlier={i: kv[i] for i in span if i in kv})
            for i in span:
                hidden = self.layer(i, hidden, row, kv)
            outputs.append(hidden)
        return torch.cat(outputs, dim=1)


class Llama(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.ops = Ops()  # plain PyTorch, until Ops.use() picks kernels
        self.model = Stack(config, self.ops)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False, ops=self.ops)
        for module in self.modules():  # after each module's own __init__, so this has the last word
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=config.initializer_range)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self,
        ids: Tensor | Step,
        sequential: bool | None = None,
        targets: Tensor | SoftTargets | None = None,
        hidden: Tensor | None = None,
    ) -> Any:
        """Logits [B, T, V] for ids [B, T]. With targets, the mean loss and an auxiliary one.

        In decoding, `ids` is a Step: new tokens, and the cache that they follow.
        Targets are the next tokens, or what another model's `teach` gave: the loss is then the KL.
        The auxiliary loss is that of `train_kv`, plus that on a teacher's residual stream.
        The loss never holds all the logits: it comes back for them, with a few tokens' `hidden`.
        """
        if hidden is None:
            matched = isinstance(targets, SoftTargets) and targets.residuals
            residuals: dict[int, Tensor] | None = {} if matched else None
            hidden, aux_loss = self._run_layers(ids, sequential, residuals)  # [B, T, C]
            if residuals and isinstance(targets, SoftTargets):
                aux_loss = aux_loss + residual_loss(residuals, targets)
            if isinstance(targets, SoftTargets) and targets.scored is not None:
                hidden = hidden[targets.scored][None]
            if targets is not None:

                def head(chunk: Tensor) -> Tensor:
                    return Llama.forward(self, ids, hidden=chunk)

                loss = self.ops.head_loss if isinstance(targets, Tensor) else self.ops.head_kl
                return loss(head, hidden, targets, self.config.vocab_size), aux_loss
        return self.lm_head(hidden)

    def _run_layers(
        self, ids: Tensor | Step, sequential: bool | None, residuals: dict[int, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        if isinstance(ids, Step):
            return self.model(ids.tokens, ids, False)
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        rows = replace(Text.at(positions, self.config, self.ops), residuals=residuals)
        sequential = self.config.use_sequential if sequential is None else sequential
        return self.model(ids, rows, sequential)

    @torch.no_grad()
    def teach(self, ids: Tensor, residual_weight: float = 0.0) -> SoftTargets:
        """This model's predictions for ids [B, T], as targets for another."""
        residuals: dict[int, Tensor] | None = {} if residual_weight else None
        hidden, _ = self._run_layers(ids, None, residuals)
        return SoftTargets(
            lambda chunk: Llama.forward(self, ids, hidden=chunk), hidden, residuals, residual_weight
        )

    @torch.no_grad()
    def step(self, step: Step) -> Tensor:
        """Logits [B, wanted, V] for new tokens that follow a cache, where their K/V are staged."""
        with self.evaluating():
            return self(step)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns dropout and its like off for a while."""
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
        """Of the activations."""
        return next(self.model.parameters()).dtype
