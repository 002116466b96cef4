"""How large each input of each quantized matrix is, on a fixed text."""

from collections import defaultdict

import torch
from torch import Tensor

from nanolook.kernels.runtime.undo import undoing
from nanolook.model import Llama
from nanolook.step import logits_of
from nanolook.text.tokenizer import Tokenizer
from nanolook.tree import Tree

TOKENS = 256
PASSES = 3  # over a cyclic span
# Several kinds of writing, so that no one kind decides.
TEXT = '''\
The harbour was rebuilt in 1874, after a winter storm had swept away its eastern wall. Trade in
timber and salt grew for thirty years, but the railway took most of it, and by 1931 fewer than 400
people lived in the town.

"Are you sure that you locked the door?" Mara asked. He nodded, though he couldn't remember, and
they walked on in silence.

Question: A tank holds 240 litres and loses 15% of its water each day. How much is left after two
days?
Answer: After one day there are 240 * 0.85 = 204 litres, so 173.4 litres remain.

def merge(left, right):
    """Returns one sorted list."""
    if not left or not right:
        return left + right

Cells store energy as ATP, which enzymes break down when a muscle contracts. Researchers suspect
that this process slows with age; however, the evidence is mixed.

Der Zug kommt heute leider zehn Minuten später. Nous avons visité le musée hier matin.

Here are three tips for your first interview:
1. **Prepare examples** of problems that you have solved.
2. Ask what the team needs most, and listen carefully.
3. Send a short note of thanks on the following day, even if you think that it went badly.
'''


def _ids(model: Llama, tokenizer: Tokenizer | None) -> list[int]:
    count = min(TOKENS, model.config.context)
    if tokenizer:
        return [each for each in tokenizer.encode(TEXT) if each < model.config.vocab_size][:count]
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, [count], generator=generator).tolist()


@torch.no_grad()
def input_sizes(model: Llama, tokenizer: Tokenizer | None) -> dict[int, Tensor]:
    """Each input's sum of squares, by the id of its weight.

    The text is read as a prompt is, since the C kernels give that the same on any count of threads.
    """
    squares = defaultdict[int, Tensor](lambda: torch.zeros((), dtype=torch.float64))
    multiply = model.ops.quantized_linear

    def watched(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])[1:]  # the first token's are huge, and like no other's
        squares[id(weight)] = squares[id(weight)] + rows.double().square().sum(0)
        return multiply(x, weight, bias)

    ids = _ids(model, tokenizer)
    with model.evaluating(), undoing(model) as undo:
        model.ops.quantized_linear = watched
        try:
            logits_of(model, [Tree.chain(ids, len(ids))], PASSES)
        finally:
            model.ops.quantized_linear = multiply
            undo()
    return squares
