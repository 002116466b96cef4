"""What generate.py does with a decoder: it answers a list of prompts, or holds a chat."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from nanolook.cli.inputs import PromptRecord
from nanolook.cli.payoff import note_if_slower
from nanolook.cli.terminal import Printer
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Sampling, Token
from nanolook.errors import UserError, first_line, notice
from nanolook.lookahead import Lookahead
from nanolook.storage.files import require_text
from nanolook.text.chat import ChatTemplate


class Job(NamedTuple):
    """One text to generate."""

    ids: list[int]
    sampling: Sampling
    where: str  # its prompt came from, for messages
    echo: str  # is printed before the text
    label: dict[str, Any]  # starts its JSON line
    record: PromptRecord | None = None

    def follow_up(self, text: str) -> list[PromptRecord]:
        """What its record asks after that answer, if anything."""
        return self.record.after(text, self.label) if self.record else []


def sampling_of(settings: dict[str, Any], eos: tuple[int, ...]) -> Sampling:
    """From the values of generate.py's sampling flags, by name."""
    own = {name: settings[name] for name in settings.keys() - {"ignore_eos", "num_samples"}}
    return Sampling(**own, eos=() if settings["ignore_eos"] else eos)


def jobs_of(
    record: PromptRecord,
    prompt: str | list[int],
    flags: dict[str, Any],
    decoder: Decoder,
    eos: tuple[int, ...],
) -> list[Job]:
    """One for each sample. The record's own settings take the place of the flags'."""
    settings = flags | record.settings
    echo = prompt if isinstance(prompt, str) else ""
    sampling = sampling_of(settings, eos)
    job = Job(decoder.encode(prompt), sampling, record.where, echo, record.label, record)
    samples = settings["num_samples"]
    if samples == 1:
        return [job]
    return [job._replace(label=job.label | {"sample": number}) for number in range(samples)]


def answer(
    decoder: Decoder, jobs: Sequence[Job], as_json: bool, pieces: list[str] | None = None
) -> list[str]:
    """Prints as it goes, and returns the texts. `pieces` gathers even an interrupted answer."""
    echoes = [job.echo for job in jobs]
    printer = Printer(as_json, decoder.tokenizer is None, echoes, [job.label for job in jobs])
    before = decoder.decode_s
    setup_before = decoder.setup_s
    for event in decoder.run([job.ids for job in jobs], [job.sampling for job in jobs]):
        if isinstance(event, Completion) and event.error:
            if len(jobs) == 1:
                continue  # `run` raises it next
            notice(f"note: {jobs[event.index].where} failed: {first_line(event.error)}")
        if isinstance(event, Token) and pieces is not None:
            pieces.append(event.text)
        printer.show(event)
    printer.note_limits(decoder)
    seconds = decoder.decode_s - before
    printer.statistics(decoder, seconds)
    if isinstance(decoder.drafter, Lookahead):
        note_if_slower(decoder, printer.done.values(), seconds, decoder.setup_s - setup_before)
    return [printer.done[index].text for index in range(len(jobs))]


def converse(decoder: Decoder, template: ChatTemplate, sampling: Sampling, as_json: bool) -> None:
    messages: list[dict[str, str]] = []
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape")):
            return
        if not line.strip():
            continue
        asked = [*messages, {"role": "user", "content": line.rstrip("\r\n")}]
        pieces = list[str]()
        try:
            require_text(line, "that line")
            job = Job(template.encode(asked), sampling, where="that line", echo="", label={})
            answer(decoder, [job], as_json, pieces)
        except KeyboardInterrupt:
            notice("\n[stopped]")
        except UserError as error:  # the conversation so far is kept
            notice(f"error: {error}")
            continue
        messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
