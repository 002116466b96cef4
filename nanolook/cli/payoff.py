"""Tells the user when lookahead, at the chosen sizes, is slower than plain decoding would be."""

import time
from collections.abc import Collection
from statistics import median

import torch

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion
from nanolook.errors import notice
from nanolook.tree import Tree

MIN_STEPS = 4  # for each text; fewer say too little
TIMINGS = 3
MARGIN = 1.1  # the timed plain steps leave out sampling, and any timing is noisy


def note_if_slower(
    decoder: Decoder, done: Collection[Completion], seconds: float, setup_s: float
) -> None:
    """The decoder has spent `seconds` on the steps of these texts, `setup_s` of them recording."""
    steps = sum(each.steps for each in done)
    executor = decoder.runner.executor
    # An edit that counts, prints or has hooks must not see steps that belong to no text.
    would_notice = executor.obstacle or executor.watch.hooks or executor.watch.code.effect
    if steps < MIN_STEPS * len(done) or would_notice:
        return
    # A step counts once for each text that took part in it.
    batch = sum(each.decode_s for each in done) / seconds
    step_s = (seconds - setup_s) / (steps / batch)
    plain_s = _plain_step_s(decoder, round(batch))
    tokens = sum(len(each.ids[1:]) for each in done) / steps
    if step_s > MARGIN * tokens * plain_s:
        notice(
            f"These sizes do not pay on this machine. A step took {1000 * step_s:.1f} ms for "
            f"{tokens:.2f} tokens, and a plain step takes {1000 * plain_s:.1f} ms. "
            "--decode auto, in place of lookahead's flags, guesses only as much as pays."
        )


@torch.inference_mode()
def _plain_step_s(decoder: Decoder, batch: int) -> float:
    """Steps of one node after the texts that the cache still holds. Nothing is committed."""
    runner = decoder.runner
    slots = range(min(batch, runner.cache.shape.slots))
    seconds = []
    for _ in range(1 + TIMINGS):  # the first call records its shape
        started = time.perf_counter()
        runner.run(slots, [Tree(0) for _ in slots]).logits[0, 0, 0].item()  # this waits for a GPU
        seconds.append(time.perf_counter() - started)
    for slot in slots:
        runner.cache.discard_staged(slot)
    return median(seconds[1:])
