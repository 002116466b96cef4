import gc
import inspect
import os
import textwrap
from collections import Counter

import pytest
import torch
from forks import SERVER
from helpers import SMOL, train_args
from internals import after_call_trying_once

from nanolook import train
from nanolook.decoding.checks import Checks
from nanolook.errors import UserError, notice_once
from nanolook.kernels.runtime import build
from nanolook.storage.hub import find_folder

CHANGING_MODELS = {"test_hooks", "test_mixing", "test_ownership", "test_replay"}

# That variant rounds activations, so it cannot match float32 closely. test_c_kernels.py covers it.
if build.variants_to_try()[0] == "avx512_bf16":
    os.environ["NANOLOOK_VARIANT"] = "avx512_vnni"

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Only without a GPU: CUDA cannot start in a fork of a process that has touched it.
    slow = "torch._dynamo torch.distributed.checkpoint torch.distributed.fsdp"
    SERVER.set_forkserver_preload([*slow.split(), "transformers.models.llama.modeling_llama"])


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="follow the marks slow and one_in")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    later_cases, left_out = Counter(), set()
    for item in reversed(items):  # a list of cases tends to end with the hardest
        sample = item.get_closest_marker("one_in")
        is_passed_over = sample and later_cases[item.function] % sample.args[0]
        later_cases[item.function] += 1
        if is_passed_over or item.get_closest_marker("slow"):
            left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Each full collection would walk all of torch and transformers again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(inspect.getsource(textwrap), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus):
    """A standard-layout run, with its own SentencePiece tokenizer. Tests must not change it."""
    out_dir = tmp_path_factory.mktemp("trained") / "run"
    train.main(train_args(corpus, out_dir, "train.steps=30"))
    return out_dir


@pytest.fixture(scope="session")
def smol():
    try:
        return find_folder(SMOL)
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def fresh_notices():
    """A note that is printed once is printed once in each test."""
    notice_once.cache_clear()


@pytest.fixture(autouse=True)
def one_trial_a_model(request, monkeypatch):
    if request.module.__name__ not in CHANGING_MODELS:
        monkeypatch.setattr(Checks, "after_call", after_call_trying_once)


@pytest.fixture
def refusal(capsys):
    """Calls a script's main(), which must fail with one line, and returns that line."""

    def call(script, *args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            script.main([str(arg) for arg in args])
        code, printed = stopped.value.code, capsys.readouterr()
        line = code if isinstance(code, str) else printed.err.strip()
        assert code and line.startswith("error: ") and "\n" not in line
        assert not printed.out
        return line

    return call
