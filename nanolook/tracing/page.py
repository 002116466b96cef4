"""Gathers decode steps, and writes them into one web page that needs no other file."""

import json
from collections import ChainMap
from pathlib import Path
from string import Template
from typing import Any

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import StepRecord
from nanolook.lookahead import Details
from nanolook.storage.files import replacing
from nanolook.storage.paths import as_path
from nanolook.text.stream import spell_each, spell_token

MAX_BYTES = 4 << 20  # of a page's data; the steps that come after are only counted
MAX_PROMPT = 512  # tokens, at the end of each prompt
_FILES = Path(__file__).parent

Json = dict[str, Any]


class TracePage:
    """Set `decoder.on_step = page.add`, generate, and then call `save`."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.steps = 0  # on the page
        self.left_out = 0
        self._bytes = 0
        self._labels: dict[int, str] = {}  # by token
        # By the id of a request's list of tokens, which is held here so that no other gets that id.
        self._texts: dict[int, tuple[list[int], Json]] = {}

    def add(self, record: StepRecord) -> None:
        if self._bytes > MAX_BYTES:
            self.left_out += 1
            return
        is_new = id(record.sequence) not in self._texts
        text = self._new_text(record) if is_new else self._texts[id(record.sequence)][1]
        step = _step(record)
        labels = {i: self._label(i) for i in _tokens(record) - self._labels.keys()}
        known = ChainMap(labels, self._labels)
        emitted = [known[i] for i in record.emitted]  # as long as their part of the text
        self._bytes += len(_as_script([step, labels, emitted, text if is_new else None]))
        if self._bytes > MAX_BYTES:
            self.left_out += 1
            return
        text["steps"].append(step)
        self._texts[id(record.sequence)] = record.sequence, text
        self._labels |= labels
        self.steps += 1

    def save(self, path: str | Path) -> None:
        """An existing file is replaced whole, or not at all."""
        rules = self.decoder.runner.cache.shape.rules  # what each layer's queries see
        data = {
            "drafter": self.decoder.drafter.name,
            "leftOut": self.left_out,
            "rules": [rule._asdict() for rule in dict.fromkeys(rules)],
            "labels": self._labels,
            "texts": [self._with_output(*each) for each in self._texts.values()],
        }
        html, css, js = (
            (_FILES / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
        )
        page = Template(html).substitute(css=css, js=js, data=_as_script(data))
        with replacing(as_path(path).resolve()) as partial:
            partial.write_text(page, encoding="utf-8")

    def _new_text(self, record: StepRecord) -> Json:
        length = record.length - 1  # the prefill has given the first token of the output
        start = max(length - MAX_PROMPT, 0)
        prompt = "".join(self._spell(record.sequence[start:length]))
        about = {"index": record.index, "promptLength": length, "promptLeftOut": start}
        return about | {"prompt": prompt, "steps": []}

    def _with_output(self, sequence: list[int], text: Json) -> Json:
        start = text["promptLength"]
        last = text["steps"][-1]
        output = sequence[start : last["length"] + len(last["emitted"])]
        return text | {"output": self._spell(output, after=sequence[:start])}

    def _spell(self, ids: list[int], after: list[int] | None = None) -> list[str]:
        tokenizer = self.decoder.tokenizer
        return spell_each(tokenizer, ids, after or []) if tokenizer else [f"{i} " for i in ids]

    def _label(self, token: int) -> str:
        tokenizer = self.decoder.tokenizer
        return spell_token(tokenizer, token) if tokenizer else str(token)


def _step(record: StepRecord) -> Json:
    tree = record.tree
    enter, leave = tree.intervals()  # the mask, as the kernels get it
    return {
        "number": record.number,
        "length": record.length,
        "tokens": tree.tokens,
        "parents": tree.parents,
        "depths": tree.depths,
        "kinds": list(map(tree.kind, range(len(tree)))),
        "enter": enter,
        "leave": leave,
        "path": record.path,
        "emitted": record.emitted,
        "lookahead": _lookahead(record.details) if isinstance(record.details, Details) else None,
    }


def _lookahead(details: Details) -> Json:
    return details._asdict() | {"entries": list(details.entries.items())}


def _tokens(record: StepRecord) -> set[int]:
    """All that the page shows of a step."""
    lists: list[Any] = [record.tree.tokens, record.emitted]
    if isinstance(details := record.details, Details):
        lists += [*details.window, details.predicted, *details.entries, *details.evicted]
    return {int(token) for each in lists for token in each}


def _as_script(value: object) -> str:
    """JSON in ASCII. With no `<`, no text in it can end the element that holds it."""
    # A drafter's tokens may be numpy's integers.
    return json.dumps(value, separators=(",", ":"), default=int).replace("<", "\\u003c")
