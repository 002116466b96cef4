"""The names of earlier releases, which keep working. Nothing in nanolook uses them."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType

PACKAGE = "nanolook."
ALIASES = {
    # An old module, and today's.
    "approximate": "decoding.approximate",
    "chat": "text.chat",
    "config_file": "storage.config_file",
    "corpus": "training.corpus",
    "data": "training.data",
    "decode": "decoding.decode",
    "draft": "drafters.draft",
    "drafting": "retired_drafting",
    "evidence": "retired_drafting",
    "files": "storage.files",
    "graphs": "kernels.graphs",
    "harness": "measuring.harness",
    "hf_config": "storage.hf_config",
    "hub": "storage.hub",
    "metrics": "training.metrics",
    "optimize": "training.optimize",
    "options": "cli.options",
    "pacing": "retired_drafting",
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
    # An old name in one of today's modules, and what it stands for.
    "benchmarks.layouts:largest_batch": "benchmarks.serving:largest_batch",
    "benchmarks.layouts:throughput": "benchmarks.serving:throughput",
    "benchmarks.layouts:throughputs": "benchmarks.serving:throughputs",
    "checkpoint:stop_tokens": "retired:stop_tokens",
    "checkpoint:weight_files": "storage.weights:weight_files",
    "cli.options:read_prompts": "retired:read_prompts",
    "decoding.approximate:twin": "decoding.approximate:last_seen",
    "decoding.decode:likeliest": "kernels.top_k:likeliest",
    "decoding.generation:likeliest": "kernels.top_k:likeliest",
    "decoding.tuning:pack_products": "retired:pack_products",
    "decoding.tuning:split": "retired:split",
    "decoding.tuning:split_heads": "retired:split_heads",
    "decoding.tuning:use_fewer_operators": "retired:nothing_to_do",
    "drafters.draft:pack": "kvcache:pack",
    "drafters.draft:pack_chain": "retired:pack_chain",
    "kernels.cross_entropy:cross_entropy": "retired:cross_entropy",
    "kernels.cross_entropy:cross_entropy_chunked": "retired:cross_entropy_chunked",
    "kernels.cross_entropy:cross_entropy_triton": "retired:cross_entropy_triton",
    "kernels.cross_entropy:gradients": "retired:loss_gradients",
    "kernels.cross_entropy:mean_loss": "retired:mean_loss",
    "kernels.cross_entropy:outputs": "retired:loss_outputs",
    "kernels.cross_entropy:remember": "retired:loss_remember",
    "kernels.cross_entropy:summed_loss": "retired:summed_loss",
    "kernels.linear:can_pack_half": "retired:can_pack_half",
    "kernels.linear:pack": "retired:pack_weight",
    "kernels.linear:pack_half": "retired:pack_half",
    "kernels.rmsnorm:lean": "retired:lean",
    "kernels.rope:launch": "retired:rope_launch",
    "kernels.rope:pair_up": "retired:pair_up",
    "kernels.rope:rope_paired": "retired:rope_paired",
    "kernels.rope:rope_store": "retired:rope_store",
    "kernels.rope:rope_store_triton": "retired:rope_store_triton",
    "kernels.rope:rotation_paired": "retired:rotation_paired",
    "rows:StepPlan": "kvcache:StepPlan",
    "storage.config_file:BOOLEANS": "storage.typed:BOOLEANS",
    "text.tokenizer:FILES": "retired:TOKENIZER_FILES",
    "text.tokenizer:SIDE_FILES": "text.declared:SIDE_FILES",
    "text.tokenizer:train_tokenizer": "training.run_tokenizer:train_tokenizer",
    "training.data:load_splits": "training.splits:load_splits",
    # A module, and what gives its classes their old methods. It adds names, and replaces none.
    "decoding.generation:*": "retired:generation_methods",
    "kernels.ops:*": "retired:ops_methods",
    "model:*": "retired:model_methods",
    "rows:*": "retired:rows_methods",
}


def _old_name(module: str, name: str) -> object:
    if f"{module}:{name}" not in ALIASES:
        raise AttributeError(f"module '{PACKAGE}{module}' has no attribute '{name}'")
    return resolve_name(PACKAGE + ALIASES[f"{module}:{name}"])


class _Moved(Loader):
    """An old path gives the very module that the new one gives."""

    def exec_module(self, module: ModuleType) -> None:
        new = ALIASES[module.__name__.removeprefix(PACKAGE)]
        sys.modules[module.__name__] = import_module(PACKAGE + new)


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name = module.__name__.removeprefix(PACKAGE)
        vars(module)["__getattr__"] = partial(_old_name, name)
        if f"{name}:*" in ALIASES:
            resolve_name(PACKAGE + ALIASES[f"{name}:*"])(module)


class OldNames(MetaPathFinder):
    """Acts at import, so that a module which nobody asks for is never loaded."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        name = fullname.removeprefix(PACKAGE)
        if name == fullname:
            return None
        if name in ALIASES:
            return ModuleSpec(fullname, _Moved())
        if not any(old.startswith(f"{name}:") for old in ALIASES):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            spec.loader = _WithOldNames(fullname, spec.origin)
        return spec
