"""Installed outside the checkout, with no network: the dependencies come from this environment."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT, copy_source, train_args

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
IMPORTS = "import nanolook.model as m; from transformers import LlamaForCausalLM; print(m.__file__)"


def call(*line, **how):
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True, **how).stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree, with its uncommitted edits, as a repository of its own."""
    folder = copy_source(tmp_path / "source")
    author = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false".split()
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        call("git", *step, cwd=folder)
    return folder


def install(source, target):
    """Returns the package's files."""
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", target, source)
    assert {path.name.split("-")[0] for path in target.iterdir()} == {"bin", "nanolook"}
    files = [*target.glob("bin/*"), *target.glob("nanolook/**/*")]
    return {path.relative_to(target): path.read_bytes() for path in files if path.is_file()}


def wheel_of(source, folder):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def test_the_installed_commands(repository, corpus, tmp_path):
    target = tmp_path / "installed"
    files = install(wheel_of(repository, tmp_path / "wheel"), target)
    assert install(f"git+{repository.as_uri()}", tmp_path / "git") == files
    call(sys.executable, "-m", "hatchling", "build", "-t", "sdist", cwd=repository)
    assert install(next(repository.glob("dist/*.tar.gz")), tmp_path / "sdist") == files

    how = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    call(target / "bin/nanolook-train", *train_args(corpus, "out/run"), **how)
    flags = "--W 5 --N 4 --G 5 --max-new-tokens 9 --ignore-eos --json".split()
    printed = call(target / "bin/nanolook-generate", *flags, **how, stderr=subprocess.STDOUT)
    assert "note:" not in printed  # so the C kernels' sources came along
    (answer,) = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert len(answer["ids"]) == 9
    assert (target / "nanolook/benchmarks/prompts.jsonl").exists()
    assert call(sys.executable, "-c", IMPORTS, **how).startswith(str(target))


@pytest.mark.slow
def test_the_checkouts_kernels_folder_does_not_break_transformers():
    assert os.path.samefile(
        call(sys.executable, "-c", IMPORTS, cwd=ROOT).strip(), ROOT / "model.py"
    )


def test_a_clone_without_links_says_so(repository, tmp_path):
    call("git", "clone", "-q", "-c", "core.symlinks=false", repository, tmp_path / "clone")
    line = [sys.executable, "train.py", "--help"]
    done = subprocess.run(line, cwd=tmp_path / "clone", capture_output=True, text=True)
    assert "core.symlinks=true" in done.stderr.splitlines()[-1]
