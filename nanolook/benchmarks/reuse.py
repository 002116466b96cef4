"""bench.py prefixes: the time to the first token, with and without reusing a shared prefix."""

import itertools
import time
from argparse import Namespace
from statistics import median

import torch

from nanolook.benchmarks.report import Result, Row
from nanolook.benchmarks.workload import Workload
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.drafters.adaptive import Adaptive
from nanolook.errors import UserError
from nanolook.text.chat import ChatTemplate

CASES = ("separate requests", "samples of one prompt", "turns of a chat")
QUESTIONS = (
    "Why is the sky blue?",
    "What is the difference between a virus and a bacterium?",
    "Write two lines about the sea.",
    "How many minutes are there in a day?",
)


def prefixes(args: Namespace, device: torch.device) -> Result:
    work = Workload(args)
    if work.tokenizer is None:
        raise UserError("a system prompt needs a tokenizer, and the checkpoint has none")
    filler = itertools.cycle(itertools.chain.from_iterable(work.prompts))
    system = work.tokenizer.decode(list(itertools.islice(filler, args.prompt_length)))
    template = ChatTemplate(work.tokenizer, system)
    rows: list[Row] = []
    for case in CASES:
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for _, reuses in itertools.product(range(args.repeats), seconds):
            seconds[reuses] += _waits(case, work, template, reuses)[1:]
        whole, reused = (1000 * median(each) for each in seconds.values())
        times = {"read whole ms": whole, "reused ms": reused, "x faster": whole / reused}
        rows.append({"requests": case} | times)
    return Result({"first token": rows}, ["read whole ms", "reused ms"])


def _waits(case: str, work: Workload, template: ChatTemplate, reuses: bool) -> list[float]:
    """Each request's seconds until its first token, tokenizing included, on a new decoder."""
    decoder = Decoder(work.model, work.tokenizer, Adaptive())
    history: list[dict[str, str]] = []
    waits = []
    for number, question in enumerate(QUESTIONS):
        question = QUESTIONS[0] if case == "samples of one prompt" else question
        messages = [*history, {"role": "user", "content": question}]
        sampling = Sampling(work.args.max_new_tokens, work.args.temperature, sample=number)
        if not reuses:
            decoder.forget_prefixes()
        started = time.perf_counter()
        tokens = decoder.stream(template.encode(messages), sampling)
        first = next(tokens)
        waits.append(time.perf_counter() - started)
        answer = first.text + "".join(token.text for token in tokens)
        if case == "turns of a chat":
            history = [*messages, {"role": "assistant", "content": answer}]
    return waits
