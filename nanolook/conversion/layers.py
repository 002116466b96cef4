"""A model run a layer at a time: the device holds one block, and the host the rest.

Shapes: B rows, T tokens, C hidden size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nanolook.checkpoint import meta_model
from nanolook.config import ModelConfig
from nanolook.kvcache import KV
from nanolook.model import Block
from nanolook.rows import Text

FAST = frozenset({"onednn", "chunked_loss"})
TINY = 1e-12  # keeps a division by a mean square finite


@dataclass(frozen=True)
class Stream:
    """One batch on its way up through the layers. Its tensors wait on the host."""

    x: Tensor  # [B, T, C]
    rows: Text
    kv: dict[int, KV] = field(default_factory=dict)  # of the producers that are still to be read

    def source(self, block: Block, device: torch.device) -> KV | None:
        pair = self.kv.get(block.role.source)
        return pair and (pair[0].to(device), pair[1].to(device))


class _Gap(nn.Module):
    """Stands in for every block, so that what model.py does before and after them still runs."""

    entered: tuple[Tensor, Text]
    leaving: Tensor | None = None

    def forward(self, x: Tensor, rows: Text, *_: object) -> tuple[Tensor, None]:
        self.entered = x, rows
        return x if self.leaving is None else self.leaving, None


class Layers:
    def __init__(
        self, config: ModelConfig, weights: dict[str, Tensor], device: torch.device
    ) -> None:
        """`weights` are the original's state_dict, in any dtype. The work is in float32."""
        self.config = config
        self.weights = weights
        self.device = device
        self._gap = _Gap()
        self._ends = meta_model(config)
        self._ends.model.layers = nn.ModuleList([self._gap] * config.num_hidden_layers)
        self._ends.ops.use(FAST)
        self._fill(self._ends, "")
        self._ends.tie_weights()

    def _fill(self, module: nn.Module, prefix: str) -> None:
        own = {name: self.weights[prefix + name] for name in module.state_dict()}
        module.load_state_dict(own, assign=True)
        module.to(self.device, torch.float32).requires_grad_(False).eval()

    def block(self, index: int, config: ModelConfig | None = None) -> Block:
        """In the original's layout or that of `config`. It may share the original's tensors."""
        model = meta_model(config or self.config)
        model.ops.use(FAST)
        self._fill(model.model.layers[index], f"model.layers.{index}.")
        return model.model.layers[index]

    def embed(self, ids: Tensor) -> Stream:
        self._gap.leaving = None
        self._ends.teach(ids.to(self.device))
        x, rows = self._gap.entered
        return Stream(x.cpu(), rows)

    def logits(self, ids: Tensor, x: Tensor) -> Tensor:
        """[B, T, V], from what left the last block."""
        self._gap.leaving = x.to(self.device)
        return self._ends(ids.to(self.device))

    @torch.no_grad()
    def advance(self, block: Block, stream: Stream, keep: set[int]) -> tuple[Stream, Tensor]:
        """The stream after this block, with the K/V of the layers in `keep`; and its x halfway,
        after attention.
        """
        x = stream.x.to(self.device, copy=True)  # a hook may change it in place
        with outputs_of(block.self_attn) as attended:
            out, own = block(x, stream.rows, stream.source(block, self.device), block.role.produces)
        kv = stream.kv | ({block.role.index: (own[0].cpu(), own[1].cpu())} if own else {})
        after = Stream(out.cpu(), stream.rows, {i: kv[i] for i in kv.keys() & keep})
        return after, stream.x + attended[0][0].cpu()

    def attend(self, block: Block, stream: Stream) -> tuple[Tensor, Tensor]:
        """The first half of a block: what enters its o_proj, and its attention's output."""
        normed, _ = block.input_layernorm(stream.x.to(self.device))
        source = stream.source(block, self.device)
        entered: list[Tensor] = []
        with block.self_attn.o_proj.register_forward_pre_hook(lambda _, x: entered.extend(x)):
            attended, _ = block.self_attn(normed, stream.rows, source, block.role.reads_itself)
        return entered[0], attended


@contextmanager
def outputs_of(module: nn.Module) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with module.register_forward_hook(lambda _, __, output: outputs.append(output)):
        yield outputs


def rms(x: Tensor) -> Tensor:
    """[..., C] to [..., 1]."""
    return (x.square().mean(-1, keepdim=True) + TINY).sqrt()
