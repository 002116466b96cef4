"""A Llama whose layers share keys and values. nanolook copies this file into such checkpoints.

    model = AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)

It needs only transformers. In the config, `kv_layout` gives for each layer the one whose K/V it
reads, and a trailing `s` makes it slide. Only layers that are read have K/V weights and a cache.
`family` adds Qwen2's bias on q, k and v, or Qwen3's norm on each head of q and k.

Shapes: B sequences, T new tokens, S keys, H heads, D head size.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama.configuration_llama import LlamaConfig
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaForCausalLM,
    LlamaModel,
    LlamaPreTrainedModel,
    LlamaRMSNorm,
    apply_rotary_pos_emb,
    repeat_kv,
)
from transformers.utils import can_return_tuple


class SharedKVConfig(LlamaConfig):
    """A class of its own, so that loading this model leaves other Llamas as they were."""

    def sources(self) -> list[int]:
        return [int(entry.rstrip("s")) for entry in self.kv_layout.split("_")]

    def producers(self) -> list[int]:
        """In the order of the cache's layers, whose first must not be empty."""
        return sorted(set(self.sources()))


@dataclass
class Shared:
    """What the layers of one call have in common."""

    cache: Any
    parts: Tensor | None  # [B, all tokens]: a token sees only those with its own number
    past: int  # tokens before the new ones
    made: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # K/V, with the new ones


class SharedKVAttention(LlamaAttention):
    def __init__(self, config: SharedKVConfig, index: int) -> None:
        super().__init__(config, index)
        self.source = config.sources()[index]
        self.nodiag = config.force_nodiag or self.source > index  # it sees earlier tokens only
        slides = config.kv_layout.split("_")[index].endswith("s")
        self.window = config.sliding_window if slides else None
        self.producers = config.producers()
        family = getattr(config, "family", "llama")
        if family == "qwen2":
            for each in (self.q_proj, self.k_proj, self.v_proj):
                each.bias = torch.nn.Parameter(torch.zeros(each.out_features))
        norm = LlamaRMSNorm if family == "qwen3" else torch.nn.Identity
        self.q_norm = norm(self.head_dim, config.rms_norm_eps)
        self.k_norm = norm(self.head_dim, config.rms_norm_eps)
        if index not in self.producers:
            del self.k_proj, self.v_proj, self.k_norm

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # [B, H, T, D]

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any, shared: Shared, **_: Any
    ) -> tuple[Tensor, None]:
        q = self.q_norm(self.heads(self.q_proj(hidden_states)))
        q = apply_rotary_pos_emb(q, q, *position_embeddings)[0]
        if self.layer_idx in self.producers:
            k = self.k_norm(self.heads(self.k_proj(hidden_states)))
            k = apply_rotary_pos_emb(k, k, *position_embeddings)[0]
            v = self.heads(self.v_proj(hidden_states))
            if shared.cache is not None:
                k, v = shared.cache.update(k, v, self.producers.index(self.layer_idx))
            shared.made[self.layer_idx] = k, v
        out = torch.zeros_like(q)
        if self.source in shared.made:
            out = self.attend(q, *shared.made[self.source], shared.past + q.shape[2], shared)
        elif shared.past:  # its source is a higher layer, which has not yet seen the new token
            stored = shared.cache.layers[self.producers.index(self.source)]
            out = self.attend(q, stored.keys, stored.values, shared.past, shared)
        return self.o_proj(out.transpose(1, 2).flatten(2)), None

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, end: int, shared: Shared) -> Tensor:
        """The keys are those of the last S tokens before `end`."""
        keys = repeat_kv(keys.to(q.device), self.num_key_value_groups)  # maybe from another GPU
        values = repeat_kv(values.to(q.device), self.num_key_value_groups)
        if not (self.nodiag or self.window or shared.past) and shared.parts is None:
            return F.scaled_dot_product_attention(q, keys, values, is_causal=True)
        key_positions = torch.arange(end - keys.shape[2], end, device=q.device)
        own = shared.past + torch.arange(q.shape[2], device=q.device)
        distance = own[:, None] - key_positions
        seen = distance >= int(self.nodiag)  # [T, S]
        if self.window:
            seen = seen & (distance < self.window)
        if shared.parts is not None:
            parts = shared.parts.to(q.device)[:, None]
            seen = seen & (parts[..., own, None] == parts[..., None, key_positions])  # [B, 1, T, S]
        sees_nothing = ~seen.any(-1, keepdim=True)
        out = F.scaled_dot_product_attention(q, keys, values, seen | sees_nothing)
        return out.masked_fill(sees_nothing, 0)


class SharedKVModel(LlamaModel):
    config_class = SharedKVConfig
    supports_gradient_checkpointing = False  # a layer run twice would fill the cache twice

    def __init__(self, config: SharedKVConfig) -> None:
        # The stored hidden_act stops a plain Llama from loading, with random K/V weights.
        plain = copy.copy(config)
        plain.hidden_act = "silu"
        super().__init__(plain)
        self.config = config
        for index, layer in enumerate(self.layers):
            layer.self_attn = SharedKVAttention(config, index)
        self.cyclic = any(source > index for index, source in enumerate(config.sources()))

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> BaseModelOutputWithPast:
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = options.get("past_key_values", cache)  # its name in earlier versions
        use_cache = self.config.use_cache if use_cache is None else use_cache
        returned = use_cache or cache is not None
        if cache is None and (use_cache or self.cyclic):
            cache = DynamicCache(config=self.config)
        if not isinstance(cache, DynamicCache | None):
            raise ValueError("shared K/V need the default DynamicCache")
        if options.get("output_attentions", self.config.output_attentions):
            raise ValueError("output_attentions is not implemented for shared K/V")
        if attention_mask is not None and attention_mask.dim() != 2:
            raise ValueError("shared K/V need an attention_mask of shape [batch, tokens]")
        past = 0 if cache is None else cache.get_seq_length()
        if position_ids is None:
            position_ids = past + torch.arange(x.shape[1], device=x.device)[None]
        parts = attention_mask  # padding is a part of its own
        if parts is None and not past:  # so is each packed document, where the positions restart
            parts = (position_ids.diff(prepend=position_ids[:, :1]) != 1).cumsum(1)
        if parts is not None and (parts == 1).all():
            parts = None

        # A layer that reads from above needs the earlier tokens finished, so those go one by one.
        size = 1 if self.cyclic else x.shape[1]
        keep = options.get("output_hidden_states") or self.config.output_hidden_states
        pieces = []
        for hidden, positions in zip(x.split(size, 1), position_ids.split(size, 1), strict=True):
            shared = Shared(cache, parts, past)
            rotation = self.rotary_emb(hidden, positions)
            states = []
            for layer in self.layers:
                states += [hidden] if keep else []
                hidden = layer(hidden, position_embeddings=rotation, shared=shared)
            pieces.append([*states, self.norm(hidden)])
            past += size
        joined = tuple(torch.cat(each, 1) for each in zip(*pieces, strict=True))
        outputs: Any = joined[-1], cache if returned else None, joined if keep else None
        return BaseModelOutputWithPast(*outputs)


class SharedKVForCausalLM(LlamaForCausalLM):
    config_class = SharedKVConfig
    supports_gradient_checkpointing = False

    def __init__(self, config: SharedKVConfig) -> None:
        LlamaPreTrainedModel.__init__(self, config)  # its parent would build a second stack
        self.model = SharedKVModel(config)
        self.vocab_size = config.vocab_size
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
