"""What a run tells its user: a summary when it starts, and then its progress."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch
from tqdm import tqdm

from nanolook.cli.summary import describe
from nanolook.cli.terminal import escape_controls
from nanolook.config import TrainConfig
from nanolook.errors import notice
from nanolook.training.batches import MicroBatch
from nanolook.training.chat_sequences import ChatSplit
from nanolook.training.metrics import Metrics, is_loss
from nanolook.training.optimize import StepStats
from nanolook.training.run import Run


def announce(run: Run) -> None:
    say = run.world.say
    training = run.training
    batch_size = run.config.train.batch_size
    say(describe(run.model_config, torch.float32))
    plan = f"{training.stop:,} training tokens; {run.steps:,} steps"
    if isinstance(training, ChatSplit):
        say(f"{plan} of {batch_size} sequences on {run.world.device}")
        say(f"{training.report}; {len(run.validation):,} sequences are for validation")
        example = escape_controls(training.marked_example(run.tokenizer))
        say(f"the first conversation, with «what is scored» marked:\n{example}")
    else:
        say(f"{plan} of {batch_size * training.block:,} tokens on {run.world.device}")
    if run.is_finished:
        say(f"{run.out_dir.folder} is finished")
    elif run.out_dir.state:
        say(f"resuming {run.out_dir.folder} from step {run.saved_step}")
    for warning in _warnings(run):
        say(f"note: {warning}")


def _warnings(run: Run) -> Iterator[str]:
    model = run.model_config
    settings = run.config.train
    layers = model.layout.without_gradient()
    is_grouped = model.use_sequential or model.pass_groups > 1
    if layers and model.passes[1] == 1 and not is_grouped:
        yield f"with one backward pass, layers {layers} get no gradient for K/V"
    for change in run.changes:
        yield f"{change}; resuming with this command's settings"
    if settings.epochs != TrainConfig.epochs and settings.steps:
        yield "train.epochs: no effect when train.steps is set"
    if settings.init_kv != TrainConfig.init_kv and not settings.init_from:
        yield "train.init_kv: no effect without train.init_from"
    if settings.residual_weight and not settings.teacher:
        yield "train.residual_weight: no effect without train.teacher"
    if settings.parallel != TrainConfig.parallel and run.world.size == 1:
        yield "train.parallel: no effect in one process"


class Log:
    """A line on stderr and a record in `metrics`, which only the leading process has."""

    def __init__(self, run: Run, metrics: Metrics | None) -> None:
        self.run = run
        self.metrics = metrics
        self.recent: list[tuple[StepStats, int, float]] = []  # with each step's tokens and seconds

    def add_step(self, stats: StepStats, batches: Sequence[MicroBatch], seconds: float) -> None:
        tokens = self.run.world.size * sum(batch.ids.numel() for batch in batches)
        self.recent.append((stats, tokens, seconds))

    def write_training(self, step: int, lr: float) -> None:
        """The loss and the speed are means since the last line. The rest is from this step."""
        run = self.run
        stats, tokens, seconds = zip(*self.recent, strict=True)
        self.recent.clear()
        values = {"loss": sum(each.loss for each in stats) / len(stats)}
        if run.teacher and run.config.train.residual_weight:
            values["aux_loss"] = stats[-1].aux_loss
        elif run.model_config.train_kv:
            values["kv_loss"] = stats[-1].aux_loss
        speed = sum(tokens) / sum(seconds)
        values |= {"lr": lr, "grad_norm": stats[-1].grad_norm, "tokens_per_s": speed}
        time_left = tqdm.format_interval((run.steps - step) * fmean(seconds))
        self._write(step, values, f"{speed:,.0f} tokens/s", f"{time_left} left")

    def write_validation(self, step: int, losses: dict[str, float]) -> None:
        if losses:
            self._write(step, losses)

    def _write(self, step: int, values: dict[str, float], *remarks: str) -> None:
        if self.metrics:
            self.metrics.append(step, values)
            losses = [f"{name} {value:.4f}" for name, value in values.items() if is_loss(name)]
            notice("  ".join([f"step {step}/{self.run.steps}", *losses, *remarks]))


@contextmanager
def open_log(run: Run) -> Iterator[Log]:
    """If the run fails before its first save, metrics.jsonl is put back as it was found."""
    if run.is_finished or not run.world.leads:
        yield Log(run, None)
        return
    run.out_dir.begin(run.record)
    metrics = Metrics(run.out_dir.folder, run.saved_step, run.config.train.tensorboard)
    try:
        yield Log(run, metrics)
    except Exception:
        if not run.out_dir.has_saved:
            metrics.undo()
        raise
