"""What generate.py prints. A model's text never reaches the terminal as a control sequence."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Event
from nanolook.errors import first_line, notice
from nanolook.escaping import escape_controls
from nanolook.hardware import format_bytes

GREEN = "\x1b[32m"
RESET = "\x1b[0m"
JSON_KEYS = ("text", "ids", "cached_tokens", "steps", "passes", "prefill_s", "decode_s", "finish")


class Printer:
    """Prints in input order: the first unfinished prompt streams, and later ones wait."""

    def __init__(
        self, as_json: bool, as_ids: bool, echoes: list[str], labels: Sequence[dict[str, Any]] = ()
    ) -> None:
        """Each prompt's JSON line starts with its label."""
        self.labels = labels or [{}] * len(echoes)
        self.as_json = as_json
        self.as_ids = as_ids
        self.colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self.waiting = [["" if as_json else escape_controls(echo)] for echo in echoes]
        self.done: dict[int, Completion] = {}
        self.current = 0

    def show(self, event: Event) -> None:
        if isinstance(event, Completion):
            self.done[event.index] = event
            fields = self.labels[event.index] | {key: getattr(event, key) for key in JSON_KEYS}
            fields |= {"error": first_line(event.error)} if event.error else {}
            line = json.dumps(fields | self._logprobs(event), default=str)
            self.waiting[event.index].append(line + "\n" if self.as_json else "\n")
        elif not self.as_json:
            text = f"{event.id} " if self.as_ids else escape_controls(event.text)
            coloured = self.colour and event.guessed
            self.waiting[event.index].append(GREEN + text + RESET if coloured else text)
        while self.current < len(self.waiting):
            print("".join(self.waiting[self.current]), end="", flush=True)
            self.waiting[self.current].clear()
            if self.current not in self.done:
                break
            self.current += 1

    def _logprobs(self, done: Completion) -> dict[str, Any]:
        found: dict[str, Any] = {"logprobs": done.logprobs} if done.logprobs else {}
        if any(done.top_logprobs):
            found["top_logprobs"] = [
                [{"id": i, "logprob": value} for i, value in top] for top in done.top_logprobs
            ]
        return found

    def note_limits(self, decoder: Decoder) -> None:
        """A text that was cut off must not look finished. JSON says so in `finish`."""
        limits = {
            "length": "the token limit; raise --max-new-tokens for more",
            "context": f"the model's context of {decoder.runner.context}; set --window for more",
        }
        for finish, limit in limits.items():
            count = sum(each.finish == finish for each in self.done.values())
            if count and not self.as_json:
                which = "the text" if len(self.done) == 1 else f"{count} of {len(self.done)} texts"
                notice(f"note: {which} ended at {limit}")

    def statistics(self, decoder: Decoder, seconds: float) -> None:
        done = self.done.values()
        tokens = sum(len(each.ids) for each in done)
        steps = sum(each.steps for each in done)
        decoded = sum(len(each.ids[1:]) for each in done)  # each first token came from the prefill
        figures = [f"{tokens} tokens", f"{steps} steps"]
        if steps:
            figures += [f"{decoded / steps:.2f} tokens/step", f"{decoded / seconds:.1f} tokens/s"]
            if decoder.runner.cyclic:
                figures.append(f"{sum(each.passes for each in done) / decoded:.2f} passes/token")
        figures.append(f"prefill {sum(each.prefill_s for each in done):.2f} s")
        figures.append(f"cache {format_bytes(decoder.runner.cache.shape.nbytes)}")
        notice(
            f"[{decoder.drafter.name}{', approximate' * bool(decoder.runner.approximate)}] "
            + ", ".join(figures)
        )
