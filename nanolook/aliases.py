"""The names of earlier releases, which keep working. Nothing in nanolook uses them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "nanolook."
ALIASES = {
    "approximate": "decoding.approximate",
    "chat": "text.chat",
    "config_file": "storage.config_file",
    "corpus": "training.corpus",
    "data": "training.data",
    "decode": "decoding.decode",
    "draft": "drafters.draft",
    "drafting": "drafters.adaptive",
    "evidence": "drafters.adaptive",
    "files": "storage.files",
    "graphs": "kernels.graphs",
    "harness": "measuring.harness",
    "hf_config": "storage.hf_config",
    "hub": "storage.hub",
    "metrics": "training.metrics",
    "optimize": "training.optimize",
    "options": "cli.options",
    "pacing": "drafters.adaptive",
    "parallel": "training.parallel",
    "plots": "measuring.plots",
    "run_folder": "training.run_folder",
    "run_state": "training.run_state",
    "runner": "decoding.decode",
    "sampling": "decoding.generation",
    "scoring": "measuring.scoring",
    "summary": "cli.summary",
    "terminal": "cli.terminal",
    "textstream": "text.tokenizer",
    "tokenizer": "text.tokenizer",
    "tuning": "decoding.tuning",
}


class _Moved(Loader):
    """An old path gives the very module that the new one gives."""

    def exec_module(self, module: ModuleType) -> None:
        new = ALIASES[module.__name__.removeprefix(PACKAGE)]
        sys.modules[module.__name__] = import_module(PACKAGE + new)


class OldNames(MetaPathFinder):
    """Acts at import, so that a module which nobody asks for is never loaded."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith(PACKAGE) and fullname.removeprefix(PACKAGE) in ALIASES:
            return ModuleSpec(fullname, _Moved())
        return None
