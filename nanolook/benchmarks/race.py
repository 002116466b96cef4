"""Runs decoders side by side on the same prompts, and tabulates their speeds."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import median

from tqdm import tqdm

from nanolook.benchmarks.report import Row
from nanolook.benchmarks.timing import MIN_SECONDS, ratio
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling

Peer = Callable[[list[int], Completion], Completion]  # takes a prompt and plain decoding's result
Rounds = list[list[Completion]]  # indexed by round, and then by prompt
LOOP_NGRAM = 8
LOOP_FRACTION = 0.25  # a text loops if more than this fraction of its N-grams are repeats
WARM_UP_TOKENS = 8


def _decode_s(decoder: Decoder) -> float:
    """Graph captures are left out: a user pays for them once, but every round here would."""
    return decoder.decode_s - (decoder.setup_s if decoder.runner.static else 0.0)


def in_lockstep(
    decoders: Mapping[str, Decoder], prompts: Sequence[list[int]], settings: Sampling
) -> dict[str, list[Completion]]:
    """The decoder that has emitted the fewest tokens goes next, so noise slows them all alike."""
    for decoder in decoders.values():
        decoder.forget_prefixes()  # the peers read each prompt whole too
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
    for name, completions in done.items():
        completions.sort(key=lambda each: each.index)
        for each in completions:  # the batch's time is divided equally among its prompts
            each.decode_s = (_decode_s(decoders[name]) - before[name]) / len(prompts)
    return done


def race(
    makers: Mapping[str, Callable[[], Decoder]],
    prompts: Sequence[list[int]],
    settings: Sampling,
    repeats: int,
    peers: Mapping[str, Peer],
) -> dict[str, Rounds]:
    """Each round makes new decoders, so that no drafter has already seen a prompt.

    One of `makers` must be called "plain". Peers need a batch size of 1.
    """
    warm_up = replace(settings, max_new_tokens=min(WARM_UP_TOKENS, settings.max_new_tokens))
    done = in_lockstep({name: make() for name, make in makers.items()}, prompts[:1], warm_up)
    for peer in peers.values():
        peer(prompts[0], done["plain"][0])

    results: dict[str, Rounds] = {name: [[] for _ in range(repeats)] for name in [*makers, *peers]}
    for repeat in range(repeats):
        decoders = {name: make() for name, make in makers.items()}
        size = decoders["plain"].batch_size
        for start in tqdm(range(0, len(prompts), size), f"round {repeat + 1}", disable=None):
            done = in_lockstep(decoders, prompts[start : start + size], settings)
            for name, peer in peers.items():
                done[name] = [peer(prompts[start], done["plain"][0])]
            for name, completions in done.items():
                results[name][repeat] += completions
    return results


def subset(results: dict[str, Rounds], prompts: Sequence[int]) -> dict[str, Rounds]:
    return {name: [[done[i] for i in prompts] for done in results[name]] for name in results}


def speeds(rounds: Rounds) -> list[float]:
    """Each round's tokens a second. The prefill, and the one token that it gives, are left out."""
    tokens = [sum(len(each.ids) - 1 for each in done) for done in rounds]
    seconds = [sum(each.decode_s for each in done) for done in rounds]
    return [max(n, 1) / max(s, MIN_SECONDS) for n, s in zip(tokens, seconds, strict=True)]


def loops(ids: list[int]) -> bool:
    ngrams = [tuple(ids[i : i + LOOP_NGRAM]) for i in range(len(ids) - LOOP_NGRAM + 1)]
    return len(set(ngrams)) < (1 - LOOP_FRACTION) * len(ngrams)


def speed_table(results: dict[str, Rounds], rivals: Mapping[str, str] | None = None) -> list[Row]:
    """Each of the `rivals` gives a column its name, and the system that it compares with."""
    plain = results["plain"]
    baselines = {"plain": "plain", **(rivals or {})}
    rows = []
    for name, rounds in results.items():
        done = [each for completions in rounds for each in completions]
        own = speeds(rounds)
        steps = max(sum(each.steps for each in done), 1)
        row = {
            "system": name,
            "tokens/step": sum(len(each.ids) - 1 for each in done) / steps,
            "tokens/s": median(own),
            "slowest": min(own),
            "fastest": max(own),
        }
        for column, baseline in baselines.items():
            row[f"x {column}"] = ratio(own, speeds(results[baseline]))
        same = sum(a.ids == b.ids for a, b in zip(rounds[0], plain[0], strict=True))
        row["first token ms"] = 1000 * median(each.prefill_s for each in done)
        row["same text"] = f"{same}/{len(plain[0])}"
        rows.append(row)
    return rows
