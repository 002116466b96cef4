"""A run's out_dir: a checkpoint of the last weights, with best/, run.json and the state inside."""

import math
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypedDict

import torch

from nanolook.checkpoint import (
    build_model,
    naming_checkpoint,
    read_config,
    rewire,
    save_checkpoint,
    with_more_tokens,
)
from nanolook.config import FORMAT_VERSION, Config, ModelConfig
from nanolook.errors import UserError, naming, require
from nanolook.hardware import require_memory
from nanolook.model import Llama
from nanolook.storage.files import read_json
from nanolook.storage.hf_config import MODELING_FILE, from_hugging_face, to_hugging_face
from nanolook.storage.hub import find_folder
from nanolook.storage.paths import user_path
from nanolook.storage.typed import typed
from nanolook.storage.weights import fingerprint, read_notes, read_weights, require_finite
from nanolook.text.tokenizer import Tokenizer
from nanolook.training import changes
from nanolook.training.metrics import Metrics
from nanolook.training.out_dir import OutDir, Record
from nanolook.training.parallel import World, gather_weights
from nanolook.training.run_state import read_progress, save_state
from nanolook.training.run_tokenizer import choose_tokenizer

_MOVE_IT = "move it away, and the run will save its own"


class _BestNotes(TypedDict):
    val_loss: float


class Run:
    def __init__(self, config: Config, world: World) -> None:
        """Settles the tokenizer and the model's config, for a new run or a resumed one."""
        self.config = config
        self.world = world
        self.folder = user_path(str(config.train.out_dir))
        self.files = OutDir(self.folder)
        self.state = self.files.state
        self.progress = read_progress(self.state) if self.state else {"step": 0, "rows": 0}
        self.validation = ""  # says which rows the validation losses are of
        self.start = None  # the checkpoint that a new run starts from
        self.base = None  # its config, which a resumed run remembers
        self._changes: list[str] = []
        resumed = self.files.resumed
        if resumed:
            self._changes = changes.changed_start(config, resumed, self.files.path)
            if resumed["base"]:
                self.base = from_hugging_face(resumed["base"], self.files.path)
        elif config.train.init_from:
            self.start = find_folder(config.train.init_from)
            self.files.require_outside(self.start)
            self.base = read_config(self.start)
        self.teacher = find_folder(config.train.teacher) if config.train.teacher else None
        if self.teacher:
            self.files.require_apart(self.teacher)
        self.tokenizer = self.find_tokenizer()
        with naming(self.files.path) if resumed and self.base else nullcontext():
            self.model_config = self.resolve_model_config()
        self.record: Record = {
            "format_version": FORMAT_VERSION,
            "base": to_hugging_face(self.base) if self.base else None,
            "model": to_hugging_face(self.model_config),
            "tokenizer": self.tokenizer.fingerprint,
            "settings": asdict(config),
            "has_state": bool(self.state),
            "id": uuid.uuid4().hex,
            "start": fingerprint(self.start) if self.start else None,
        }
        if resumed:
            self.record |= {"id": resumed.get("id"), "start": resumed.get("start")}
            self.require_same(resumed)
            self._notes(self.folder)

    def _notes(self, folder: Path) -> dict[str, str] | None:
        """The header of the weights that this run saved there, if they are still there."""
        path = folder / "model.safetensors"
        if not path.exists():
            return None
        notes = read_notes(path, _MOVE_IT)
        own = "step" in notes and notes.get("run") == self.record["id"]
        require(own, f"{path} is not from the run in {self.files.path}; {_MOVE_IT}")
        return notes

    @property
    def digests(self) -> list[str]:
        """Of the token files that the saved run trained and validated on."""
        return [str(self.progress.get(key, "")).split(" ")[0] for key in ("data", "validation")]

    def find_tokenizer(self) -> Tokenizer:
        start = self.start or (None if self.files.resumed else self.teacher)
        return choose_tokenizer(self.config, self.files, start, self.world.leads)

    def resolve_model_config(self) -> ModelConfig:
        given = self.config.model
        tokenizer = self.tokenizer
        if resumed := self.files.resumed:  # the tokenizer and the data settled these at its start
            was = from_hugging_face(resumed["model"], self.files.path)
            settled = ["eos_token_id"] + ["bos_token_id", "vocab_size"] * (self.base is None)
            given = {key: getattr(was, key) for key in settled} | given
        if self.base is None:
            eos = () if tokenizer.eos_id is None else (tokenizer.eos_id,)
            implied: dict[str, Any] = {"bos_token_id": tokenizer.bos_id, "eos_token_id": eos}
            implied["vocab_size"] = tokenizer.size
            config = ModelConfig(**implied | given)
        elif "layer_types" in given:
            config = self.base.with_layout(**given)
        else:
            config = replace(self.base, **given)
        tokenizer.require_fits(config.vocab_size)
        block = self.config.data.block_size
        context = config.context
        require(
            block <= context,
            f"data.block_size ({block}) is over model.max_position_embeddings ({context})",
        )
        return config

    def end_texts_at(self, *ids: int | None) -> None:
        """A new model must stop at the tokens that end its training texts."""
        if not self.files.resumed and "eos_token_id" not in self.config.model:
            known = [i for i in ids if i is not None and i < self.model_config.vocab_size]
            self.model_config = self.model_config.ending_at(*known)
            self.record["model"] = to_hugging_face(self.model_config)

    def require_same(self, record: Record) -> None:
        changes.require_same_model(self.record["model"], record, self.files.path)
        changes.require_same_trainable(self.config, record, self.files.path)

    def review(self, steps: int, data: str, validation: str, teacher: str = "") -> list[str]:
        """How this command differs from the saved run. A finished one can follow no change."""
        self.validation = validation
        if not (self.state and self.files.resumed):
            return []
        done = self.progress["step"]
        finished = done >= steps
        changed = changes.changed_settings(
            self.config, self.files.resumed, self.files.path, finished
        )
        if "validation" in self.progress:  # then its text is compared, and not its name
            changed.pop("data.validation", None)
        if teacher and "teacher" in self.progress:  # likewise, its weights
            changed.pop("train.teacher", None)
            if teacher != self.progress["teacher"]:
                changed["train.teacher"] = f"the teacher has changed since {self.state} was saved"
        found = [*self._changes, *changed.values()]
        found += changes.changed_data(self.progress, self.state, data, validation)
        if done > steps:
            found.append(f"{self.state} is at step {done}, past the {steps} asked for")
        if finished and found:
            raise UserError(
                f"{found[0]}, and the run is over; "
                f"set train.steps above {done} to go on, or choose another train.out_dir"
            )
        for path in (self.folder / "config.json", self.folder / "best/config.json"):
            edited = path.exists() and changes.is_edited(path, self.record["model"])
            require(finished or not edited, f"{path} was edited, and would be replaced; {_MOVE_IT}")
        return found

    def initial_model(self) -> Llama:
        """On the CPU, the same in every process. A saved state is loaded over it later."""
        settings = self.config.train
        cpu = torch.device("cpu")
        with torch.device("meta"):
            nbytes = sum(weight.nbytes for weight in Llama(self.model_config).parameters())
        require_memory(nbytes, cpu, "the model", "give the model section a smaller shape")
        torch.manual_seed(settings.seed)
        source = self.folder / "best" if self.must_score_best() else self.start
        if source is None:
            return Llama(self.model_config)
        weights = read_weights(source)
        with naming_checkpoint(source):
            if self.start and self.base:
                weights = rewire(weights, self.base, self.model_config, settings.init_kv)
                added = self.model_config.vocab_size - self.base.vocab_size
                weights = with_more_tokens(weights, added)
            return build_model(self.model_config, weights, torch.float32, cpu)

    def _best_notes(self) -> dict[str, str] | None:
        return self._notes(self.folder / "best") if self.state else None

    def must_score_best(self) -> bool:
        """Whether best/ may have been scored on other rows. It is then the initial model."""
        notes = self._best_notes()
        return notes is not None and notes.get("validation") != self.validation

    def best_loss(self) -> float:
        """Read from the best weights' own header, so that the two can never disagree."""
        notes = self._best_notes()
        with naming(self.folder / "best" / "model.safetensors"):
            return typed(notes, _BestNotes, "")["val_loss"] if notes else math.inf

    @contextmanager
    def logging(self, steps: int) -> Iterator[Metrics]:
        """For the leader. If it fails before any save, the folder is left as it was found."""
        self.files.begin(self.record)
        metrics = Metrics(self.folder, self.progress["step"], steps, self.config.train.tensorboard)
        try:
            yield metrics
        except Exception:
            if not self.files.saved:
                metrics.undo()
            raise

    def export(self, model: Llama, folder: Path, notes: dict[str, str]) -> None:
        weights = gather_weights(model, self.world)
        if self.world.leads:
            require_finite(weights, "nothing was saved, so lower train.lr and resume")
            if run := self.record["id"]:
                notes = notes | {"run": run}
            save_checkpoint(folder, self.model_config, weights, self.tokenizer, notes)

    @contextmanager
    def _saving(self) -> Iterator[Path]:
        scratch = self.files.scratch
        if self.world.leads:
            shutil.rmtree(scratch, ignore_errors=True)
        try:
            yield scratch
            if self.world.leads:
                self.files.commit(self.record)
        finally:
            if self.world.leads:
                shutil.rmtree(scratch, ignore_errors=True)

    def save(
        self,
        model: Llama,
        optimizer: torch.optim.AdamW,
        progress: dict[str, Any],
        best: float | None = None,
    ) -> None:
        """With `best`, their validation loss, the weights become best/ too."""
        with self._saving() as scratch:
            if best is not None:
                self._export_best(model, progress["step"], best)
            self.export(model, scratch, {"step": str(progress["step"])})
            save_state(scratch, model, optimizer, progress, self.world)

    def save_best(self, model: Llama, step: int, loss: float) -> None:
        with self._saving():
            self._export_best(model, step, loss)

    def _export_best(self, model: Llama, step: int, loss: float) -> None:
        notes = {"step": str(step), "val_loss": repr(loss), "validation": self.validation}
        self.export(model, self.files.scratch / "best", notes)

    def restore(self, model: Llama) -> list[str]:
        """Writes those of the checkpoint's files that are gone, and names them."""
        names = ["config.json", "model.safetensors", *self.tokenizer.files]
        config = self.folder / "config.json"
        if config.exists() and "auto_map" in read_json(config) and not model.config.standard:
            names.append(MODELING_FILE)
        lost = [name for name in names if not (self.folder / name).exists()]
        if self.world.anyone(bool(lost)):
            with self._saving() as scratch:
                self.export(model, scratch, {"step": str(self.progress["step"])})
                for name in {*names} - {*lost} if self.world.leads else ():
                    (scratch / name).unlink()
        return lost
