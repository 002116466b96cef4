"""The shape of the source, which its readers rely on."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import LAYOUTS, ROOT, tiny_model

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.kvcache import Streaming
from nanolook.text.tokenizer import load_tokenizer

PACKAGE = ROOT / "nanolook"


def test_the_root_shows_the_design():
    done = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        pytest.skip("this is not a git checkout")
    assert len({".git", *(name.split("/")[0] for name in done.stdout.splitlines())}) <= 24
    for name in "model.py kvcache.py lookahead.py train.py generate.py kernels".split():
        assert (PACKAGE / name).resolve() == ROOT.resolve() / name


@pytest.mark.parametrize("layout", ["standard", "lckv"])
def test_a_decode_step_crosses_eight_files_outside_the_kernels(trained, layout):
    model = tune(tiny_model(vocab_size=400, **LAYOUTS[layout]), "pack,c")  # a replay crosses fewer
    decoder = Decoder(model, load_tokenizer(trained), Adaptive(16), streaming=Streaming(2, 9))
    tokens, files = decoder.stream("def", Sampling(8, temperature=1.0)), set()
    next(tokens)
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        list(tokens)
    finally:
        sys.setprofile(None)
    ours = {
        file.name for file in files if PACKAGE in file.parents and file.parent.name != "kernels"
    }
    assert {"model.py", "adaptive.py", "tokenizer.py"} <= ours and len(ours) <= 8, ours
