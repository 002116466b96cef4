"""Pretrain or fine-tune a Llama of any layout. The same command resumes; torchrun scales it out."""

import math
import signal
import sys
import time
from contextlib import ExitStack

from nanolook.config import Config
from nanolook.errors import KILLED_BY, Parser, command, notice, notice_once, require
from nanolook.storage.config_file import load_config
from nanolook.storage.paths import user_path

RESUME = "nothing was overwritten, so lower train.lr and resume"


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
    from nanolook.cli.terminal import escape_controls
    from nanolook.kernels.ops import C_KERNELS, fast_paths
    from nanolook.storage.weights import fingerprint
    from nanolook.text.chat import ChatTemplate
    from nanolook.training.changes import unused_settings
    from nanolook.training.chat_rows import ChatSplit
    from nanolook.training.optimize import (
        accumulate,
        exact_loss,
        has_diverged,
        learning_rate,
        loss_shares,
        make_optimizer,
        trial_step,
        validate,
    )
    from nanolook.training.out_dir import claimed
    from nanolook.training.parallel import join_world, prepare
    from nanolook.training.run_folder import Run
    from nanolook.training.run_state import load_state
    from nanolook.training.splits import load_splits
    from nanolook.training.teacher import load_teacher

    settings = config.train
    out_dir = user_path(str(settings.out_dir))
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
        if world.leads:
            cleanup.enter_context(claimed(out_dir))
        run = Run(config, world)
        cache = user_path(config.data.cache_dir or out_dir / "tokens")
        training, validation = load_splits(
            config.data, run.tokenizer, cache, run.model_config.vocab_size,
            validates=settings.eval_rows > 0, in_use=run.digests,
        )  # fmt: skip
    chats = training if isinstance(training, ChatSplit) else None
    turn_end = ChatTemplate(run.tokenizer, say=notice_once).end_id if chats else None
    run.end_texts_at(run.tokenizer.eos_id, turn_end)
    world.barrier()  # all have read the folder before the leader writes in it
    done = run.progress["step"]
    rows_seen = run.progress["rows"]
    rows_left = math.ceil(settings.epochs * len(training)) - rows_seen
    steps = settings.steps or done + math.ceil(rows_left / settings.batch_size)
    data = {"data": training.tokens.digest, "validation": validation.describe(settings.eval_rows)}
    data |= {"teacher": fingerprint(run.teacher)} if run.teacher else {}
    changes = run.review(steps, **data)

    teacher = load_teacher(run.teacher, run, fast) if run.teacher and done < steps else None
    model = run.initial_model()
    layout = run.model_config.layout
    model.ops.use(fast)
    module = prepare(model, settings, world)
    optimizer = make_optimizer(model, settings)
    say(describe(model.config, torch.float32))
    size = f"{settings.batch_size} rows" if chats else f"{settings.batch_size * training.block:,}"
    say(f"{training.stop:,} training tokens; {steps:,} steps of {size} on {world.device}")
    if chats:
        say(f"{chats.report}; {len(validation):,} rows validate")
        picture = escape_controls(chats.picture(run.tokenizer))
        say(f"the first, with «what is scored» marked:\n{picture}")
    in_turns = model.config.use_sequential or model.config.pass_groups > 1
    if model.config.passes[1] == 1 and layout.without_gradient() and not in_turns:
        layers = layout.without_gradient()
        say(f"note: with one backward pass, layers {layers} get no gradient for K/V")

    best = run.best_loss()
    if done < steps and run.must_score_best():
        best = exact_loss(validate(model, validation, settings, part))
    if run.state:
        load_state(run.state, model, optimizer)
        say(f"resuming {out_dir} from step {done}" if done < steps else f"{out_dir} is finished")
    for change in changes:
        say(f"note: {change}; resuming with this command's settings")
    for unused in unused_settings(settings, world.size):
        say(f"note: {unused}")
    metrics = None
    if done == steps:
        for name in run.restore(model):
            say(f"note: {name} was gone, and is written again from {run.state}")
    elif world.leads:
        metrics = cleanup.enter_context(run.logging(steps))

    signals: list[int] = []  # the step under way is finished and saved first
    for number in (signal.SIGINT, signal.SIGTERM):
        previous = signal.signal(number, lambda number, frame: signals.append(number))
        cleanup.callback(signal.signal, number, previous)

    recent: list[tuple[float, float, int]] = []  # loss, seconds and tokens, since the last log line
    for step in range(done + 1, steps + 1):
        started = time.perf_counter()
        rows = training.shuffled(rows_seen, settings.batch_size, settings.seed)
        mine = rows[world.rank :: world.size]
        rows_seen = rows_seen + len(rows)
        parts = [
            training.batch(mine[i : i + part], world.device) for i in range(0, len(mine), part)
        ]
        shares = loss_shares(parts, world) if chats else None
        measured = accumulate(module, parts, settings, teacher, shares)
        loss, aux_loss, grad_norm = world.mean(measured)
        stopping = world.anyone(bool(signals))
        finite = math.isfinite(loss + aux_loss + grad_norm)
        if step == done + 1:  # no update has been made, so the rate is not to blame
            first_loss = loss
            origin = run.state or run.start or "the new model"
            require(finite, f"the loss of {origin} is not finite; start a run from other weights")
        require(finite, f"the loss or its gradient is not finite at step {step}; {RESUME}")
        lr = learning_rate(step, steps, settings)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        tokens = world.size * sum(ids.numel() for ids, _ in parts)
        recent.append((loss, time.perf_counter() - started, tokens))

        if metrics and (step % settings.log_every == 0 or step in (1, steps)):
            loss, seconds, read = (sum(each) / len(recent) for each in zip(*recent, strict=True))
            values = {"loss": loss}
            if teacher and settings.residual_weight:
                values["aux_loss"] = aux_loss
            elif model.config.train_kv:
                values["kv_loss"] = aux_loss
            values |= {"lr": lr, "grad_norm": grad_norm, "tokens_per_s": read / seconds}
            metrics.log(step, values, seconds)
            recent.clear()
        new_best = None
        if step % settings.eval_every == 0 or step == steps:
            losses = validate(model, validation, settings, part, teacher)
            finite = all(map(math.isfinite, losses.values()))
            require(finite, f"the validation loss is not finite at step {step}; {RESUME}")
            if metrics and losses:
                metrics.log(step, losses)
            if world.anyone(exact_loss(losses) < best):
                new_best = exact_loss(losses)
        last = stopping or step == steps
        saving = last or step % settings.save_every == 0
        if saving or new_best is not None:  # the update itself may have ruined the weights
            trial = world.mean(trial_step(module, parts[0], settings, teacher))
            if has_diverged(trial, first_loss, model.config.vocab_size):
                cause = f"step {step} has diverged (loss {trial[0]:.3g}, gradient {trial[2]:.3g})"
                require(not last, f"{cause}; {RESUME}")
                say(f"note: {cause}, and is not saved")
                continue
        if saving:
            run.save(model, optimizer, {"step": step, "rows": rows_seen} | data, new_best)
        elif new_best is not None:
            run.save_best(model, step, new_best)
        best = best if new_best is None else new_best
        if stopping and step < steps:
            say(f"saved step {step} in {out_dir}; the same command resumes")
            sys.exit(KILLED_BY + (signals or [signal.SIGTERM])[0])
    say(f"checkpoint in {out_dir}")


if __name__ == "__main__":
    main()
