"""Which files in an out_dir are the run's own. It replaces and removes those, and no others.

run.json lists each under `made` before it is made. A save is written whole in a scratch folder
and only then moved into place, so one that fails changes nothing.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from nanolook.errors import UserError, require
from nanolook.storage.files import locked, sync, write_json
from nanolook.storage.hf_config import MODELING_FILE
from nanolook.storage.paths import making
from nanolook.storage.typed import read_typed
from nanolook.storage.weights import SMALL_FILES, WEIGHT_FILES
from nanolook.training.metrics import METRICS
from nanolook.training.run_state import saved_states

SCRATCH = "state.partial"
# What a run writes, and what would be read as part of its checkpoints. The weights come last.
_CHECKPOINT = [*SMALL_FILES, MODELING_FILE, *WEIGHT_FILES]
_RESERVED = [*_CHECKPOINT, METRICS, "best", *(f"best/{name}" for name in _CHECKPOINT)]
# What the first release never wrote.
_NEVER_WRITTEN = (MODELING_FILE, "generation_config.json", "chat_template.json", *WEIGHT_FILES[1:])


class Record(TypedDict):
    """run.json."""

    format_version: int
    base: dict[str, Any] | None  # the config of the checkpoint that the run started from
    model: dict[str, Any]
    tokenizer: str  # its fingerprint
    settings: dict[str, dict[str, Any]]
    has_state: bool
    id: NotRequired[str | None]  # its weights' headers carry it
    start: NotRequired[str | None]  # the fingerprint of the weights that it started from
    made: NotRequired[list[str]]


class OutDir:
    def __init__(self, folder: Path) -> None:
        """Reads only. It refuses a folder where somebody else's file has one of a run's names."""
        self.folder = folder
        self.scratch = folder / SCRATCH
        self.path = folder / "run.json"
        self.record = read_typed(self.path, Record) if os.path.lexists(self.path) else None
        self.state = next(reversed(saved_states(folder)), None)
        self.resumed = self.record if self.state else None  # the record, as it was found
        self.saved = False  # by this process
        self.made = self._made_before()
        require(
            self.record or not self.state,
            f"{self.path} is missing; restore it or use another train.out_dir",
        )
        require(
            self.state or not (self.record and self.record["has_state"]),
            f"{folder} has lost its state-* folder and cannot resume; "
            "give it as train.init_from, with another train.out_dir",
        )
        # Only a run takes the lock, so a scratch folder beside one is what a kill left.
        unlocked = not (self.record or (folder / ".lock").exists())
        for name in _present(folder) + [SCRATCH] * (unlocked and self.scratch.exists()):
            listed = f" (it is not listed in {self.path.name})" if self.record else ""
            require(
                name in self.made,
                f"{folder / name} is not this run's{listed}, and would be replaced or mixed with "
                "its files; move it away, or choose another train.out_dir",
            )
        # A run that saved no state starts again, and its first save replaces all of that attempt.
        self.stale = set() if self.state else self.made - {METRICS}

    def _made_before(self) -> set[str]:
        """A run of the first release has no list, and before its first save not even run.json."""
        if self.record is None:
            path = self.folder / METRICS
            if not ((self.folder / ".lock").exists() and path.is_file()):
                return set()
            lines = path.read_bytes().splitlines()
            return {METRICS} if not lines or b'"tokens_per_s"' in lines[0] else set()
        present = _present(self.folder) + _states(self.folder)
        listed = self.record.get("made", [n for n in present if not n.endswith(_NEVER_WRITTEN)])
        resumed = {self.state.name} if self.state else set()
        return set(listed) & set(present) | resumed

    def require_outside(self, source: Path) -> None:
        """A run that starts again replaces its earlier attempt, so it cannot start from that."""
        own = [folder.resolve() for folder in (self.folder, self.folder / "best")]
        require(
            not self.stale or source.resolve() not in own,
            f"the run would replace {source}, which it starts from; choose another train.out_dir",
        )

    def require_apart(self, teacher: Path) -> None:
        own = [folder.resolve() for folder in (self.folder, self.folder / "best")]
        require(
            teacher.resolve() not in own,
            f"the run would replace its teacher, {teacher}; copy it, or use another train.out_dir",
        )

    def begin(self, record: Record) -> None:
        """Before the first step."""
        if self.record is None or METRICS not in self.made:
            self.made.add(METRICS)
            self._write(self.record or record)

    def commit(self, record: Record) -> None:
        """Moves the scratch folder's files into place. A kill at any point leaves a whole run."""
        files = _present(self.scratch)
        states = _states(self.scratch)
        self.saved = True
        self.made |= {*files, *states}
        # Stored settings describe the stored state, so they change only after it.
        self._write(self.record if self.record and self.state else record)
        self._remove(self.stale - {*files})
        self.stale = set()
        for name in files + states:  # the checkpoint is never older than the state
            if name == "best":
                (self.folder / name).mkdir(exist_ok=True)
            else:
                (self.scratch / name).replace(self.folder / name)
        if "best" in files:
            sync(self.folder / "best")
        sync(self.folder)
        if states:
            self.state = self.folder / states[0]
            self._write(record | {"has_state": True})
            self._remove(self.made & {*_states(self.folder)} - {*states})

    def _write(self, record: Record) -> None:
        self.record = record | {"made": sorted(self.made)}
        write_json(self.path, self.record)

    def _remove(self, names: set[str]) -> None:
        for name in sorted(names, reverse=True):  # a folder's files before it
            path = self.folder / name
            if name.startswith("state-"):
                shutil.rmtree(path)
            elif not path.is_dir():
                path.unlink(missing_ok=True)
            elif not any(path.iterdir()):
                path.rmdir()
            if not os.path.lexists(path):
                self.made.discard(name)


def _present(folder: Path) -> list[str]:
    return [name for name in _RESERVED if os.path.lexists(folder / name)]


def _states(folder: Path) -> list[str]:
    return [state.name for state in saved_states(folder)]


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """For one process. A run that is refused before it begins takes back what it made."""
    require(not folder.is_file(), f"{folder} is a file; give train.out_dir a folder")
    OutDir(folder)  # before even a lock is left in somebody's folder
    new = {name for name in (".lock", "tokens", SCRATCH) if not os.path.lexists(folder / name)}
    with making(folder), locked(folder):
        try:
            yield
        except (UserError, OSError):
            if not (folder / "run.json").exists():
                if "tokens" in new:
                    shutil.rmtree(folder / "tokens", ignore_errors=True)
                if ".lock" in new:
                    (folder / ".lock").unlink()
            raise
        finally:
            if SCRATCH in new:
                shutil.rmtree(folder / SCRATCH, ignore_errors=True)
