"""A Llama whose layers may share keys and values.

Shapes: B sequences, T new tokens, C hidden size, H heads, D head size, V vocabulary.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanolook.config import ModelConfig
from nanolook.kernels.ops import Ops
from nanolook.layout import Role
from nanolook.rows import KV, Rows, Step, Text


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool, ops: Ops) -> None:
        super().__init__(inputs, outputs, bias)
        self.ops = ops

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps, self.ops = config.rms_norm_eps, ops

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

    def gate_up(self, x: Tensor) -> tuple[Tensor, Tensor]:  # tuning.py makes this one product
        return self.gate_proj(x), self.up_proj(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.swiglu(*self.gate_up(x)))


class Attention(nn.Module):
    """Attention for every layout. `role` says whose K/V it reads; `rows` knows where they are."""

    def __init__(self, config: ModelConfig, role: Role, ops: Ops) -> None:
        super().__init__()
        self.role, self.head_size = role, config.head_size
        linear = partial(Linear, bias=config.attention_bias, ops=ops)
        width = config.num_attention_heads * config.head_size
        self.q_proj = linear(config.hidden_size, width)
        if role.produces:
            self.k_proj = linear(config.hidden_size, config.kv_heads * config.head_size)
            self.v_proj = linear(config.hidden_size, config.kv_heads * config.head_size)
        self.o_proj = linear(width, config.hidden_size)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))  # [B, T, H, D]

    def kv(self, x: Tensor) -> tuple[Tensor, Tensor]:  # tuning.py makes this one product
        return self.heads(self.k_proj(x)), self.heads(self.v_proj(x))

    def qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # and this
        return self.heads(self.q_proj(x)), *self.kv(x)

    def forward(
        self, x: Tensor, rows: Rows, source: KV | None, produce: bool
    ) -> tuple[Tensor, KV | None]:
        """The output [B, T, C], and this layer's own K/V if asked to produce them."""
        own = None
        if produce:
            q, k, v = self.qkv(x)
            own = rows.store(self.role, k, v)
            source = own if self.role.reads_itself else source
        else:
            q = self.heads(self.q_proj(x))
        if isinstance(rows, Step) and rows.trims(self.role):  # only the wanted rows attend
            out = rows.wanted_only.attend(self.role, rows.pick(q), source)
            return rows.spread(self.o_proj(out.flatten(2))), own
        return self.o_proj(rows.attend(self.role, q, source).flatten(2)), own


class Block(nn.Module):
    def __init__(self, config: ModelConfig, role: Role, ops: Ops) -> None:
        super().__init__()
        self.role = role
        self.input_layernorm = RMSNorm(config, ops)
        self.self_attn = Attention(config, role, ops)
        self.post_attention_layernorm = RMSNorm(config, ops)
        self.mlp = MLP(config, ops)

    def produce(self, x: Tensor, rows: Rows) -> KV:
        """This layer's K/V and nothing more."""
        return rows.store(self.role, *self.self_attn.kv(self.input_layernorm(x)[0]))

    def forward(
        self, x: Tensor, rows: Rows, source: KV | None, produce: bool
    ) -> tuple[Tensor, KV | None]:
        attended, own = self.self_attn(self.input_layernorm(x)[0], rows, source, produce)
        normed, x = self.post_attention_layernorm(x, attended)
        return x + self.mlp(normed), own


class Stack(nn.Module):
    """Tokens to final hidden states: the loop over layers, spans and passes."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        self.config, self.layout = config, config.layout
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Block(config, role, ops) for role in self.layout.roles)
        self.norm = RMSNorm(config, ops)
        self.recompute = False  # activation checkpointing

    def forward(self, ids: Tensor, rows: Rows, sequential: bool = False) -> tuple[Tensor, Tensor]:
        """The wanted rows' hidden states [B, wanted, C], and the `train_kv` loss."""
        x = self.embed_tokens(ids).to(self.norm.weight.dtype)  # [B, T, C]
        kv: dict[int, KV] = {}  # each producer's latest K/V
        kv_loss = x.new_zeros(())
        for stage in self.layout.stages:
            cyclic = len(stage) > 1
            if cyclic and sequential:
                assert isinstance(rows, Text)
                x = self.token_by_token(stage, x, rows, kv)
                continue
            before = self.early_passes(stage, x, rows, kv) if cyclic else {}
            for i in stage:
                if i == self.layout.producers[-1] and isinstance(rows, Step) and rows.has_unread:
                    # From here on, a row matters only if its logits do.
                    kv[i] = self.layers[i].produce(x, rows)
                    x, rows = rows.pick(x), rows.wanted_only
                    if x.numel() == 0:
                        return x, kv_loss
                    x = self.layer(i, x, rows, kv, produce=False)
                else:
                    x = self.layer(i, x, rows, kv)
            if self.config.train_kv and isinstance(rows, Text):
                for i in before:
                    for new, old in zip(kv[i], before[i], strict=True):
                        kv_loss = kv_loss + F.mse_loss(new.float(), old.float())
        return self.norm(x)[0], kv_loss

    def layer(
        self, i: int, x: Tensor, rows: Rows, kv: dict[int, KV], produce: bool = True
    ) -> Tensor:
        """Runs layer i. If its source lies above, `kv` still holds the previous pass's K/V."""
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
        handed_on = self.layout.read_from_below(span)
        rows.start_span(handed_on)
        with_gradient = self.config.passes[1] if torch.is_grad_enabled() else 0
        for remaining in range(rows.passes, 1, -1):
            with torch.set_grad_enabled(remaining <= with_gradient):
                hidden = x
                for i in span[:-1]:
                    hidden = self.layer(i, hidden, rows, kv)
                kv[span[-1]] = self.layers[span[-1]].produce(hidden, rows)  # nothing else is read
            if remaining == with_gradient + 1:
                torch.clear_autocast_cache()  # weights cast without gradient would never get one
            if rows.settled(handed_on):
                break
        return {i: kv[i] for i in handed_on if i in kv}

    def token_by_token(self, span: range, x: Tensor, rows: Text, kv: dict[int, KV]) -> Tensor:
        """The exact result, which the passes approach: for one token there is no cycle."""
        outputs = []
        for position, hidden in enumerate(x.split(1, dim=1)):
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
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.tie_weights()
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(weight)
            elif weight.dim() == 2:
                nn.init.normal_(weight, std=config.initializer_range)

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and the cache."""
        return self.model.norm.weight.dtype

    def forward(
        self, ids: Tensor, sequential: bool | None = None, targets: Tensor | None = None
    ) -> Any:
        """Logits [B, T, V] for ids [B, T]. With targets, the mean loss and the `train_kv` loss."""
        if sequential is None:
            sequential = self.config.use_sequential
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        hidden, kv_loss = self.model(ids, Text.at(positions, self.config, self.ops), sequential)
        if targets is None:
            return self.lm_head(hidden)
        return self.ops.cross_entropy(hidden, self.lm_head.weight, targets), kv_loss

    @torch.no_grad()
    def step(self, step: Step) -> Tensor:
        """Logits [B, wanted, V] for new tokens that follow a cache, where their K/V are staged."""
        return self.lm_head(self.model(step.tokens, step)[0])
