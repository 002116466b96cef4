"""Runs llama.cpp's programs, on our threads and our GPU. All times are by its own clock."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import torch

from nanolook.benchmarks.race import Peer
from nanolook.benchmarks.timing import current_gpu_env
from nanolook.decoding.generation import Completion, Sampling
from nanolook.errors import UserError, require

NAME = "llama.cpp"
ALL_LAYERS = 999  # as its count of layers to put on the GPU
LOOPBACK = "127.0.0.1"
# Its default N-grams need a match of 12 tokens, which a short answer seldom has.
NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4"
STARTING_S = 600
SPARE_CONTEXT = 64  # tokens, for its guesses


def require_installed(gguf: Path, *programs: str) -> None:
    require(gguf.exists(), f"{gguf}: no such file; check the path")
    for program in programs:
        require(shutil.which(program), f"{program} is not found; add llama.cpp's programs to PATH")


def scorer_beside(server: str) -> str:
    return os.path.join(os.path.dirname(server), "llama-perplexity")


def _cores_in_use() -> set[int]:
    """By all our threads, on Linux. OpenMP may pin this one, and a program would inherit that."""
    cores = set()
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(ProcessLookupError):
            cores |= os.sched_getaffinity(int(thread.name))
    return cores


@contextmanager
def _started(
    program: str, gguf: Path, gpu: bool, flags: list[str], output: int, **variables: str
) -> Iterator[subprocess.Popen[str]]:
    hardware = f"-t {torch.get_num_threads()} -ngl {ALL_LAYERS if gpu else 0}"
    line = [program, "-m", str(gguf), *hardware.split(), *flags]
    env = (current_gpu_env() if gpu else os.environ) | variables
    cores = _cores_in_use()
    unpin = partial(os.sched_setaffinity, 0, cores) if cores else None
    with subprocess.Popen(
        line, stdout=output, stderr=subprocess.DEVNULL, errors="replace", env=env, preexec_fn=unpin
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _failed(program: str, gguf: Path) -> UserError:
    return UserError(f"{program} could not run {gguf}; try it alone to see why")


def _run(program: str, gguf: Path, gpu: bool, flags: list[str]) -> str:
    with _started(program, gguf, gpu, flags, subprocess.PIPE) as process:
        printed, _ = process.communicate()
    if process.returncode:
        raise _failed(program, gguf)
    return printed


def time_batch(
    program: str, gguf: Path, gpu: bool, prompt: int, new: int, batch: int
) -> tuple[float, float]:
    """The seconds of a batch and of one of its steps."""
    sizes = f"-npp {prompt} -ntg {new - 1} -npl {batch} -c {batch * (prompt + new)}"
    result = json.loads(_run(program, gguf, gpu, f"--output-format jsonl {sizes}".split()))
    return result["t"], result["t_tg"] / (new - 1)


def mean_kl(program: str, gguf: Path, gpu: bool, reference: Path, block: int) -> float:
    """From the log-probabilities in a file of quality.py's."""
    flags = f"-c {block} -b {block} --kl-divergence --kl-divergence-base".split()
    found = re.search(r"Mean +KLD: +(\S+)", _run(program, gguf, gpu, [*flags, str(reference)]))
    if not found:
        raise _failed(program, gguf)
    return float(found[1])


@contextmanager
def serving(
    program: str, gguf: Path, gpu: bool, longest: int, settings: Sampling, flags: str = ""
) -> Iterator[Peer]:
    """`llama-server` on loopback, with a key, for prompts of up to `longest` tokens."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex()
    context = longest + settings.max_new_tokens + SPARE_CONTEXT
    flags += f" --host {LOOPBACK} --port {port} -c {context} -np 1 --cache-ram 0"

    def ask(method: str, path: str, body: object = None) -> Any:
        """Its answer, or None if it has none."""
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        with suppress(OSError, HTTPException), closing(HTTPConnection(LOOPBACK, port)) as server:
            server.request(method, path, json.dumps(body) if body else None, headers)
            response = server.getresponse()
            return json.load(response) if response.status == HTTPStatus.OK else None
        return None

    def complete(prompt: list[int], _: Completion) -> Completion:
        answer = ask("POST", "/completion", _request(prompt, settings))
        if not answer:
            raise _failed(program, gguf)
        return _completion(answer)

    with _started(
        program, gguf, gpu, flags.split(), subprocess.DEVNULL, LLAMA_API_KEY=key
    ) as process:
        deadline = time.monotonic() + STARTING_S
        while not ask("GET", "/health"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise _failed(program, gguf)
            time.sleep(0.05)
        yield complete


def _request(prompt: list[int], settings: Sampling) -> dict[str, Any]:
    return {
        "prompt": prompt,
        "n_predict": settings.max_new_tokens,
        "temperature": settings.temperature,
        # Its other samplers would change the text, and greedy decoding needs no softmax.
        "samplers": ["temperature"] if settings.temperature else ["top_k"],
        "top_k": 1,
        "cache_prompt": False,
        "return_tokens": True,
    }


def _completion(answer: dict[str, Any]) -> Completion:
    timings = answer["timings"]
    steps = len(answer["tokens"]) - 1 - timings.get("draft_n_accepted", 0)
    prefill_s = timings["prompt_ms"] / 1000
    decode_s = timings["predicted_ms"] / 1000
    return Completion(0, answer["tokens"], steps=steps, prefill_s=prefill_s, decode_s=decode_s)
