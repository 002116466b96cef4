"""The fixed text that a model reads while it is quantized, and what a matrix learns from it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanolook.kernels.quantized_weight import GROUP
from nanolook.kernels.runtime.undo import undoing
from nanolook.model import Llama
from nanolook.step import logits_of
from nanolook.text.tokenizer import Tokenizer
from nanolook.tree import Tree

TOKENS = 256
DAMPING = 0.05  # of the mean, added to each input's mean square, since a short text misses some
POWER = -0.25  # of that, gives the input's scale; AWQ (Lin et al., 2023) scales in the same way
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


def read_text(model: Llama, tokenizer: Tokenizer | None) -> None:
    """As a prompt, since the C kernels give that the same numbers on any count of threads."""
    ids = _ids(model, tokenizer)
    with model.evaluating(), undoing(model) as undo:
        logits_of(model, [Tree.chain(ids, len(ids))])
        undo()


def input_scales(x: Tensor | None, inputs: int) -> Tensor:
    """[groups, GROUP], for a matrix that has been given x. The largest inputs get the smallest."""
    scales = torch.ones(inputs, device="cpu")
    if x is not None:
        rows = x.reshape(-1, inputs)[1:]  # the first token's are huge, and like no other's
        squares = torch.from_numpy(np.einsum("ti,ti->i", rows, rows, dtype=np.float64))  # no copy
        if 0 < squares.mean() < torch.inf:
            scales = (squares / squares.mean() + DAMPING) ** POWER
    # Keeping few digits hides the order of the sums.
    return F.pad(scales.bfloat16().float(), (0, -inputs % GROUP), value=1).view(-1, GROUP)
