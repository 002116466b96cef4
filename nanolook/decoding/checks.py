"""What a runner checks about a model that its user may have edited, or may change at any time."""

from collections import defaultdict

import torch
from torch import Tensor

from nanolook.decoding.mixing import require_tokens_apart
from nanolook.kernels.runtime.executor import Executor

_SMALL = 1 << 14  # numbers
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size; their sums are exact


class Checks:
    def __init__(self, executor: Executor, makes_trees: bool) -> None:
        self.executor = executor
        self.watch = executor.watch
        self.makes_trees = makes_trees
        self.epoch = object()  # is replaced whenever the K/V computed so far may be out of date
        self._model: object = None  # what identifies it, from a request's first call on
        self._to_try: object = None  # what must change before it is tried for mixing tokens again
        self._tried: object = None

    def start_request(self) -> None:
        self.executor.start_request()
        if self.watch.is_stale or self._model != self._identify():
            self._model = None
        if self._model is None or not self.may_reuse:
            self.epoch = object()

    @property
    def may_reuse(self) -> bool:
        """A hook may depend on anything. It may also want to see the whole prompt, as may a model
        that prints or keeps its activations.
        """
        watch = self.watch
        return not (watch.hooks or watch.code.effect or watch.outputs)

    def after_call(self) -> None:
        """The model's code is known only once it has run."""
        watch = self.watch
        if self._model is None:
            self._model = self._identify()
            # What a model prints or writes cannot be undone, so that one is tried again only if
            # it has new code.
            self._to_try = watch.codes if watch.code.effect else self._model
        now = self._to_try, [hook.key for hook in watch.hooks]
        if self.executor.may_mix_tokens and self._tried != now:
            model = self.executor.model
            with model.ops.without_triton(), watch.rehearsing() as undo:
                require_tokens_apart(model, undo, self.makes_trees)
            self._tried = now

    def _identify(self) -> object:
        tensors = self.watch.values.tensors
        # These also show a write that was undone since, unless it went through `.data`.
        writes = [tensor._version for tensor in tensors if not tensor.is_inference()]
        return self.watch.generation, writes, _checksums(tensors)


def _checksums(tensors: list[Tensor]) -> list[bytes]:
    """A write in place leaves recordings right, but not the K/V that were computed before it."""
    by_device = defaultdict[torch.device, list[Tensor]](list)
    for tensor in tensors:
        by_device[tensor.device] += _sums(tensor.detach()) if tensor.numel() else []
    return [torch.cat(each).cpu().numpy().tobytes() for each in by_device.values() if each]


def _sums(tensor: Tensor) -> list[Tensor]:
    """As bytes: a small tensor whole, or the sums of a large one's rows and columns."""
    tensor = torch.atleast_2d(tensor).flatten(0, -2).contiguous()
    if tensor.numel() <= _SMALL:
        return [tensor.flatten().view(torch.uint8)]
    bits = tensor.view(_INTEGERS.get(tensor.itemsize, torch.uint8))
    return [bits.sum(axis, dtype=bits.dtype).view(torch.uint8) for axis in (0, 1)]
