"""The frozen model whose predictions a run learns: `train.teacher`."""

from pathlib import Path

import torch

from nanolook.checkpoint import load_model, read_config
from nanolook.errors import require
from nanolook.model import Llama
from nanolook.text.tokenizer import load_tokenizer
from nanolook.training.optimize import is_half
from nanolook.training.run_folder import Run


def load_teacher(folder: Path, run: Run, fast: frozenset[str]) -> Llama:
    """Each process holds a whole one."""
    config = read_config(folder)
    tokenizer = load_tokenizer(folder)
    require(
        not tokenizer or tokenizer.vocabulary_fingerprint == run.tokenizer.vocabulary_fingerprint,
        f"the teacher in {folder} has another tokenizer than the run; they must share one",
    )
    ours = run.model_config.vocab_size
    require(
        config.vocab_size == ours,
        f"the teacher's vocab_size is {config.vocab_size} and the model's {ours}; make them equal",
    )
    shapes = {(each.num_hidden_layers, each.hidden_size) for each in (config, run.model_config)}
    require(
        len(shapes) == 1 or not run.config.train.residual_weight,
        "the teacher has another depth or width than the model; set train.residual_weight=0",
    )
    block = run.config.data.block_size
    context = config.context
    require(
        block <= context, f"data.block_size ({block}) is over the teacher's context ({context})"
    )
    device = run.world.device
    dtype = torch.bfloat16 if is_half(run.config.train, device) else torch.float32
    teacher = load_model(folder, dtype, device)
    teacher.ops.use(fast)
    return teacher.requires_grad_(False)
