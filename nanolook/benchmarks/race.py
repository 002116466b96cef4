"""Decoders side by side on the same prompts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from operator import eq
from statistics import median

from tqdm import tqdm

from nanolook.benchmarks.report import Row
from nanolook.benchmarks.timing import ratio
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling

Peer = Callable[[list[int], Completion], Completion]  # from a prompt, and plain decoding's result
Rounds = list[list[Completion]]  # for each repeat, one a prompt
LOOP_GRAM = 8
LOOP_SHARE = 0.25  # a text loops if more of its N-grams of that length are repeats
WARM_UP_TOKENS = 8


def _decode_s(decoder: Decoder) -> float:
    """Each round's decoders are new, and capture their graphs again. A user's would not."""
    return decoder.decode_s - decoder.capture_s


def in_lockstep(
    decoders: Mapping[str, Decoder], prompts: Sequence[list[int]], settings: Sampling
) -> dict[str, list[Completion]]:
    """Whoever has emitted least goes next, so all meet the same noise within milliseconds."""
    running = {name: decoder.run(prompts, settings) for name, decoder in decoders.items()}
    before = {name: _decode_s(decoder) for name, decoder in decoders.items()}
    emitted = Counter[str]()
    done = {name: list[Completion]() for name in decoders}
    while running:
        name = min(running, key=emitted.__getitem__)
        event = next(running[name], None)
        emitted[name] += 1
        if event is None:
            del running[name]
        elif isinstance(event, Completion):
            done[name].append(event)
    for name, completions in done.items():  # a batch shares its time
        completions.sort(key=lambda each: each.index)
        for each in completions:
            each.decode_s = (_decode_s(decoders[name]) - before[name]) / len(prompts)
    return done


def race(
    ours: Mapping[str, Callable[[], Decoder]],
    prompts: Sequence[list[int]],
    settings: Sampling,
    repeats: int,
    peers: Mapping[str, Peer] | None = None,
) -> dict[str, Rounds]:
    """`ours` starts with "plain". Each round has new decoders, so no table has seen a prompt."""
    peers = peers or {}
    warm_up = replace(settings, max_new_tokens=min(WARM_UP_TOKENS, settings.max_new_tokens))
    done = in_lockstep({name: make() for name, make in ours.items()}, prompts[:1], warm_up)
    for peer in peers.values():
        peer(prompts[0], done["plain"][0])
    results: dict[str, Rounds] = {name: [[] for _ in range(repeats)] for name in [*ours, *peers]}
    for repeat in range(repeats):
        decoders = {name: make() for name, make in ours.items()}
        size = decoders["plain"].batch_size
        for start in tqdm(range(0, len(prompts), size), f"round {repeat + 1}", disable=None):
            done = in_lockstep(decoders, prompts[start : start + size], settings)
            done |= {name: [peer(prompts[start], done["plain"][0])] for name, peer in peers.items()}
            for name, completions in done.items():
                results[name][repeat] += completions
    return results


def rates(rounds: Rounds, chosen: Sequence[int]) -> list[float]:
    """Tokens a second in each round, over some of the prompts, prefill left out."""
    picked = [[done[i] for i in chosen] for done in rounds]
    return [
        max(sum(len(c.ids) - 1 for c in done), 1) / max(sum(c.decode_s for c in done), 1e-9)
        for done in picked
    ]


def loops(ids: list[int]) -> bool:
    grams = [tuple(ids[i : i + LOOP_GRAM]) for i in range(len(ids) - LOOP_GRAM + 1)]
    return len(set(grams)) < (1 - LOOP_SHARE) * len(grams)


def shared(a: Completion, b: Completion) -> int:
    """How many tokens two texts have in common before they part."""
    return len(list(takewhile(bool, map(eq, a.ids, b.ids))))


def standings(results: dict[str, Rounds], chosen: Sequence[int] | None = None) -> list[Row]:
    plain = results["plain"]
    rows = []
    chosen = range(len(plain[0])) if chosen is None else chosen
    textless = [name for name, rounds in results.items() if rounds[0][0].ids[0] < 0]  # llama-bench
    for name, rounds in results.items():
        done = [each[i] for each in rounds for i in chosen]
        speeds = rates(rounds, chosen)
        steps = max(sum(c.steps for c in done), 1)
        row = {
            "system": name,
            "tokens/step": sum(len(c.ids) - 1 for c in done) / steps,
            "tokens/s": median(speeds),
            "slowest": min(speeds),
            "fastest": max(speeds),
            "x plain": ratio(speeds, rates(plain, chosen)),
        }
        for peer in textless:
            row[f"x {peer}"] = ratio(speeds, rates(results[peer], chosen))
        if name not in textless:
            same = sum(rounds[0][i].ids == plain[0][i].ids for i in chosen)
            row["first token ms"] = 1000 * median(c.prefill_s for c in done)
            row["same text"] = f"{same}/{len(chosen)}"
        rows.append(row)
    return rows


def without_loops(results: dict[str, Rounds]) -> list[Row]:
    """Small models repeat themselves, which flatters drafting."""
    varied = [i for i, done in enumerate(results["plain"][0]) if not loops(done.ids)]
    return standings(results, varied) if varied else []
