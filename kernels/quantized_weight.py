"""A weight in 8 or 4 bits: how it is stored, and how it looks to PyTorch.

Each output's inputs are cut into *groups* of 32, which share a scale. With the integers from
-128 to 127, or from -8 to 7:

    weight[output, input] = integer * scales[output, input // 32] * input_scales[input]

A *panel* of 32 outputs lies side by side, one 32-bit word each, so that a vector's lanes are
outputs. Both axes are padded with zeros. quantized.h says the same for C.
"""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.errors import UserError
from nanolook.kernels.runtime.read_only import ReadOnly, as_view_of

GROUP = 32  # inputs
PANEL = 32  # outputs
aten = torch.ops.aten


def _shifts(bits: int, device: torch.device) -> Tensor:
    """[2, 1, 16 // bits, 1]: where in its word each of a group's integers starts.

    The two halves of a group take turns, so that one mask gives C a run of inputs, each in a byte
    or a short of its own.
    """
    starts = torch.arange(0, 32, bits, dtype=torch.int32, device=device)
    return starts.view(-1, 2).T[:, None, :, None]


def to_words(integers: Tensor, bits: int) -> Tensor:
    """[panels, groups, bits, PANEL], from [panels, groups, GROUP, PANEL]. Words have no sign."""
    unsigned = integers.int().unflatten(2, (2, bits, -1)) + 2 ** (bits - 1)
    return (unsigned << _shifts(bits, integers.device)).sum((2, 4), dtype=torch.int32)


def to_integers(words: Tensor) -> Tensor:
    """[..., GROUP, outputs], from [..., bits, outputs]."""
    bits = words.shape[-2]
    unsigned = (words[..., None, :, None, :] >> _shifts(bits, words.device)) & (2**bits - 1)
    return unsigned.flatten(-4, -2) - 2 ** (bits - 1)


def in_groups(x: Tensor) -> Tensor:
    """[..., groups, GROUP] in float32, from [..., inputs]."""
    return F.pad(x.float(), (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))


class Quantized(ReadOnly):
    """To other code than its own matmul and lookup, it is a float tensor that is read-only."""

    words: Tensor  # [panels, groups, bits, PANEL]
    scales: Tensor  # [panels, groups, PANEL], in bfloat16
    input_scales: Tensor  # [groups, GROUP], in float32
    input_bits: int  # that activations are rounded to: 8, or beside 8-bit weights 16
    PARTS = "words", "scales", "input_scales"

    def __new__(
        cls, parts: list[Tensor], shape: torch.Size, dtype: torch.dtype, input_bits: int
    ) -> "Quantized":
        weight = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts[0].device)
        weight.words, weight.scales, weight.input_scales = parts
        weight.input_bits = input_bits
        return weight

    @property
    def bits(self) -> int:
        return self.words.shape[2]

    def refuse(self, what: str) -> NoReturn:
        hint = "load it without `weights` for that"
        raise UserError(f"a model with int{self.bits} weights cannot be {what}; {hint}")

    def scaled_integers(self) -> Tensor:
        """[outputs, groups, GROUP] in float32: the weight, but for `input_scales`."""
        panels = to_integers(self.words) * self.scales[:, :, None].float()
        return panels.permute(0, 3, 1, 2).flatten(0, 1)[: self.shape[0]]

    def read(self) -> Tensor:
        padded = (self.scaled_integers() * self.input_scales).flatten(1)
        return padded[:, : self.shape[1]].to(self.dtype).contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """It stays quantized when it is detached, moved or cast."""
        if func.overloadpacket is aten.to:  # only in inference mode is it still whole
            return func.decompose(*args, **kwargs or {})
        if func in (aten.detach.default, aten.alias.default, aten._to_copy.default):
            (weight,) = args
            dtype = (kwargs or {}).get("dtype") or weight.dtype
            if dtype.is_floating_point:
                parts = [part.to((kwargs or {}).get("device")) for part in weight.parts]
                with as_view_of(weight):
                    return cls(parts, weight.shape, dtype, weight.input_bits)
        return super().__torch_dispatch__(func, types, args, kwargs)

    # With these two, `Module.to` moves the parts as well.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, int]]:
        return list(self.PARTS), (self.dtype, self.input_bits)

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, settings: Any, shape: Any, _: Any) -> Tensor:
        return cls([parts[name] for name in cls.PARTS], shape, *settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """The parts are never written, so a copy can share them."""
        copy = Quantized(self.parts, self.shape, self.dtype, self.input_bits)
        vars(copy).update(vars(self))
        return copy

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse("saved")
