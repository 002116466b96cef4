"""Pretrain or fine-tune a Llama of any layout. The same command resumes; torchrun scales it out."""

import math
import shutil
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from nanolook.config import Config
from nanolook.errors import KILLED_BY, Parser, UserError, command, notice, require
from nanolook.storage.config_file import load_config
from nanolook.storage.files import locked


@command
def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("config", help="a YAML file, or a bundled config's name such as tiny_lckv")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    parser.add_argument("--kernels", help="auto, triton, torch, or a list such as rmsnorm,swiglu")
    args = parser.parse_intermixed_args(argv)
    kernels = [f"train.kernels={args.kernels}"] if args.kernels else []
    with ExitStack() as cleanup:
        train(load_config(args.config, args.overrides + kernels), cleanup)


def train(config: Config, cleanup: ExitStack) -> None:
    # Imported here, so that --help and a mistake in the config answer at once.
    import torch

    from nanolook.cli.summary import describe
    from nanolook.kernels.ops import C_KERNELS, fast_paths
    from nanolook.training.data import load_splits
    from nanolook.training.metrics import Metrics
    from nanolook.training.optimize import accumulate, learning_rate, make_optimizer, validate
    from nanolook.training.parallel import join_world, prepare
    from nanolook.training.run_folder import Run
    from nanolook.training.run_state import load_state

    settings = config.train
    out_dir = Path(str(config.train.out_dir))
    world = cleanup.enter_context(join_world(settings.device))
    say = notice if world.leads else lambda message: None
    fast = fast_paths(settings.kernels, world.device) - C_KERNELS  # those have no backward pass
    plain = settings.kernels == "torch"
    require(not (settings.compile and plain), "kernels=torch turns train.compile off; drop one")
    part, odd = divmod(settings.batch_size, world.size * settings.accumulation)
    require(
        not odd,
        f"train.batch_size ({settings.batch_size}) must be a multiple of train.accumulation "
        f"({settings.accumulation}) times the number of processes ({world.size})",
    )

    with world.leader_first():
        is_new = world.leads and not out_dir.exists()
        if world.leads:
            cleanup.enter_context(locked(out_dir))
        try:
            run = Run(config, world)
            cache = Path(config.data.cache_dir or out_dir / "tokens")
            training, validation = load_splits(config.data, run.tokenizer, cache)
        except UserError:
            if is_new:
                shutil.rmtree(out_dir)
            raise
    steps = settings.steps or math.ceil(settings.epochs * len(training) / settings.batch_size)
    step_tokens = settings.batch_size * training.block

    model = run.initial_model()
    layout = run.model_config.layout
    model.ops.use(fast)
    module = prepare(model, settings, world)
    optimizer = make_optimizer(model, settings)
    say(describe(model.config, torch.float32))
    say(f"{training.stop:,} training tokens; {steps:,} steps of {step_tokens:,} on {world.device}")
    if model.config.passes[1] == 1 and layout.starved() and not model.config.use_sequential:
        say(f"note: with one backward pass, layers {layout.starved()} get no gradient for K/V")

    done = 0
    rows_seen = 0
    best = run.best_loss()
    if run.state:
        progress = load_state(run.state, model, optimizer)
        done = progress["step"]
        rows_seen = progress["rows"]
        say(f"resuming {out_dir} from step {done}" if done < steps else f"{out_dir} is finished")
        if progress["data"] != training.tokens.digest:
            say("note: the training data has changed since that save")
    metrics = Metrics(out_dir, done, steps, settings.tensorboard) if world.leads else None

    signals: list[int] = []  # the step under way is finished and saved first
    for number in (signal.SIGINT, signal.SIGTERM):
        previous = signal.signal(number, lambda number, frame: signals.append(number))
        cleanup.callback(signal.signal, number, previous)

    recent: list[tuple[float, float]] = []  # loss and seconds, since the last log line
    for step in range(done + 1, steps + 1):
        started = time.perf_counter()
        rows = training.shuffled(rows_seen, settings.batch_size, settings.seed)
        mine = rows[world.rank :: world.size]
        rows_seen = rows_seen + len(rows)
        parts = [
            training.batch(mine[i : i + part], world.device) for i in range(0, len(mine), part)
        ]
        loss, kv_loss, grad_norm = world.mean(accumulate(module, parts, settings))
        stopping = world.anyone(bool(signals))
        require(
            math.isfinite(loss + kv_loss + grad_norm),
            f"the loss or its gradient is not finite at step {step}; the last save is untouched, "
            "so lower train.lr and resume",
        )
        lr = learning_rate(step, steps, settings)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        recent.append((loss, time.perf_counter() - started))

        if metrics and (step % settings.log_every == 0 or step in (1, steps)):
            loss, seconds = (sum(column) / len(recent) for column in zip(*recent, strict=True))
            values = {"loss": loss} | ({"kv_loss": kv_loss} if model.config.train_kv else {})
            values |= {"lr": lr, "grad_norm": grad_norm, "tokens_per_s": step_tokens / seconds}
            metrics.log(step, values, seconds)
            recent.clear()
        if step % settings.eval_every == 0 or step == steps:
            losses = validate(model, validation, settings, part)
            finite = all(map(math.isfinite, losses.values()))
            require(finite, f"the validation loss is not finite at step {step}; lower train.lr")
            if metrics and losses:
                metrics.log(step, losses)
            exact = losses.get("val_loss_sequential", losses.get("val_loss", math.inf))
            if world.anyone(exact < best):
                best = exact
                run.save_best(model, step, best)
        if step % settings.save_every == 0 or step == steps or stopping:
            progress = {"step": step, "rows": rows_seen, "data": training.tokens.digest}
            run.save(model, optimizer, progress)
        if stopping and step < steps:
            say(f"saved step {step} in {out_dir}; the same command resumes")
            sys.exit(KILLED_BY + (signals or [signal.SIGTERM])[0])
    say(f"checkpoint in {out_dir}")


if __name__ == "__main__":
    main()
