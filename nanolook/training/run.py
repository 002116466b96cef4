"""What one command trains: its tokenizer, the model's config, its data and its number of steps."""

import math
import uuid
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanolook.checkpoint import read_config
from nanolook.config import FORMAT_VERSION, Config, ModelConfig
from nanolook.errors import require
from nanolook.kernels.fast_paths import C_KERNELS, fast_paths
from nanolook.storage.hf_config import from_hugging_face, to_hugging_face
from nanolook.storage.hub import find_folder
from nanolook.storage.paths import user_path
from nanolook.storage.weights import fingerprint
from nanolook.training import resume
from nanolook.training.batches import MicroBatch, micro_batch_size, micro_batches
from nanolook.training.chat_sequences import ChatSplit
from nanolook.training.out_dir import Record, claimed
from nanolook.training.parallel import World
from nanolook.training.run_config import resolve_model_config, with_end_tokens
from nanolook.training.run_state import read_progress
from nanolook.training.run_tokenizer import choose_tokenizer
from nanolook.training.splits import load_splits

_NO_PROGRESS: dict[str, Any] = {"step": 0, "rows": 0}  # the stored key "rows" counts sequences


class Run:
    def __init__(self, config: Config, world: World, cleanup: ExitStack) -> None:
        """Sets up a new run or a saved one. Its folder stays locked until `cleanup` closes."""
        settings = config.train
        self.config = config
        self.world = world
        # The C kernels have no backward pass.
        self.fast_paths = fast_paths(settings.kernels, world.device) - C_KERNELS
        require(
            not (settings.compile and settings.kernels == "torch"),
            "train.compile cannot be used with train.kernels=torch; drop one of them",
        )
        self.micro_batch_size = micro_batch_size(settings, world)

        folder = user_path(str(settings.out_dir))
        with world.leader_first():  # it makes the tokenizer and token files that the others read
            if world.leads:
                resume.check_folder(folder)  # before even a lock is left in somebody else's folder
                cleanup.enter_context(claimed(folder))
            self.out_dir = resume.check_folder(folder)
            state = self.out_dir.state
            self._progress = read_progress(state) if state else _NO_PROGRESS
            self.changes = resume.check_init_from(config, self.out_dir)  # for the user, in words
            self._find_checkpoints()
            self._choose_model()
            self._load_data()
        world.barrier()  # every process has read the folder before the leader writes in it

        self.saved_step: int = self._progress["step"]
        sequences_left = math.ceil(settings.epochs * len(self.training)) - self._progress["rows"]
        steps_left = math.ceil(sequences_left / settings.batch_size)
        self.steps: int = settings.steps or self.saved_step + steps_left
        self.record = self._make_record()
        self.changes = resume.check_changes(
            config, self.out_dir, self._progress, self.fingerprints, self.steps, self.changes
        )

    def _find_checkpoints(self) -> None:
        settings = self.config.train
        saved = self.out_dir.resumed
        self.start: Path | None = None  # the checkpoint that a new run starts from
        self.base: ModelConfig | None = None  # its config, which a resumed run has in run.json
        self.teacher: Path | None = None
        if saved and saved["base"]:
            self.base = from_hugging_face(saved["base"], self.out_dir.path)
        if settings.init_from and not saved:
            self.start = find_folder(settings.init_from)
            resume.check_source(self.out_dir, self.start)
            self.base = read_config(self.start)
        if settings.teacher:
            self.teacher = find_folder(settings.teacher)
            resume.check_teacher(self.out_dir, self.teacher)

    def _choose_model(self) -> None:
        source = None if self.out_dir.resumed else self.start or self.teacher
        self.tokenizer = choose_tokenizer(self.config, self.out_dir, source, self.world.leads)
        self.model_config = resolve_model_config(
            self.config, self.tokenizer, self.base, self.out_dir
        )
        resume.check_model(self.config, self.model_config, self.out_dir)

    def _load_data(self) -> None:
        data = self.config.data
        eval_sequences = self.config.train.eval_rows
        saved = [self._progress.get(key, "") for key in ("data", "validation")]
        self.training, self.validation = load_splits(
            data,
            self.tokenizer,
            user_path(data.cache_dir or self.out_dir.folder / "tokens"),
            self.model_config.vocab_size,
            validates=eval_sequences > 0,
            in_use=[each.split(" ")[0] for each in saved],  # each starts with its tokens' digest
        )
        # A resume compares the data and the teacher by their contents, and not by their names.
        self.fingerprints = {
            "data": self.training.tokens.digest,
            "validation": self.validation.fingerprint(eval_sequences),
        }
        if self.teacher:
            self.fingerprints["teacher"] = fingerprint(self.teacher)
        if not self.out_dir.resumed and "eos_token_id" not in self.config.model:
            has_chats = isinstance(self.training, ChatSplit)
            self.model_config = with_end_tokens(self.model_config, self.tokenizer, has_chats)

    def _make_record(self) -> Record:
        saved = self.out_dir.resumed
        start = fingerprint(self.start) if self.start else None
        return {
            "format_version": FORMAT_VERSION,
            "base": to_hugging_face(self.base) if self.base else None,
            "model": to_hugging_face(self.model_config),
            "tokenizer": self.tokenizer.fingerprint,
            "settings": asdict(self.config),
            "has_state": bool(saved),
            "id": saved.get("id") if saved else uuid.uuid4().hex,
            "start": saved.get("start") if saved else start,
        }

    @property
    def is_finished(self) -> bool:
        """Whether an earlier command has already taken every step."""
        return self.saved_step == self.steps

    def must_score_best(self) -> bool:
        """Whether best/ may have been scored on other validation data than this command's."""
        if self.is_finished or not self.out_dir.resumed:
            return False
        header = self.out_dir.weights_header(self.out_dir.best)
        return header is not None and header.get("validation") != self.fingerprints["validation"]

    def micro_batches(self, step: int) -> list[MicroBatch]:
        first = self._sequences_after(step - 1)
        return micro_batches(self.training, first, self.config.train, self.world)

    def progress_after(self, step: int) -> dict[str, Any]:
        """What progress.json stores."""
        return {"step": step, "rows": self._sequences_after(step)} | self.fingerprints

    def _sequences_after(self, step: int) -> int:
        """Counted from the last save, since the batch size may have been different before it."""
        return self._progress["rows"] + (step - self.saved_step) * self.config.train.batch_size
