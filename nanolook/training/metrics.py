"""Training progress: a line on stderr, a record in metrics.jsonl, and TensorBoard if asked."""

import importlib.util
import json
from datetime import timedelta
from pathlib import Path

from nanolook.errors import notice, require
from nanolook.storage.files import replacing


class Metrics:
    def __init__(self, folder: Path, step: int, steps: int, tensorboard: bool) -> None:
        """Drops the records after `step`: a resumed run writes them again."""
        self.path = folder / "metrics.jsonl"
        self.steps = steps
        self.board = None
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        whole = [line for line in lines if line.endswith(b"}\n")]
        with replacing(self.path) as partial:
            partial.write_bytes(
                b"".join(line for line in whole if json.loads(line)["step"] <= step)
            )
        if tensorboard:
            installed = importlib.util.find_spec("tensorboard")
            require(installed, "train.tensorboard needs a package: pip install tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, values: dict[str, float], seconds_a_step: float | None = None) -> None:
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | values) + "\n")
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()
        shown = [f"{name} {value:.4f}" for name, value in values.items() if "loss" in name]
        if seconds_a_step is not None:
            left = timedelta(seconds=round((self.steps - step) * seconds_a_step))
            shown += [f"{values['tokens_per_s']:,.0f} tokens/s", f"{left} left"]
        notice("  ".join([f"step {step}/{self.steps}", *shown]))
