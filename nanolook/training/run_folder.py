"""A run's out_dir: a checkpoint of the last weights, with best/, run.json and the state inside."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from nanolook.checkpoint import (
    build_model,
    read_config,
    read_weights,
    rewire,
    save_checkpoint,
    stop_tokens,
)
from nanolook.config import FORMAT_VERSION, Config, ModelConfig, require_format
from nanolook.errors import UserError, require
from nanolook.hardware import require_memory
from nanolook.model import Llama
from nanolook.storage.files import read_json, write_json
from nanolook.storage.hf_config import from_hugging_face, to_hugging_face
from nanolook.storage.hub import find_folder
from nanolook.text.tokenizer import MAIN_FILES, Tokenizer, load_tokenizer, train_tokenizer
from nanolook.training.corpus import tokenizer_sample
from nanolook.training.data import training_files
from nanolook.training.parallel import World, gather_weights
from nanolook.training.run_state import save_state, saved_states


class Run:
    def __init__(self, config: Config, world: World) -> None:
        """Settles the tokenizer and the model's config, for a new run or a resumed one."""
        self.config = config
        self.world = world
        self.folder = Path(str(config.train.out_dir))
        self.state = next(reversed(saved_states(self.folder)), None)
        record_path = self.folder / "run.json"
        init_from = config.train.init_from
        require(
            record_path.exists() or not (self.folder / "config.json").exists(),
            f"{self.folder} holds a checkpoint that is not a run; choose another train.out_dir",
        )
        record = read_json(record_path) if record_path.exists() else {}
        require_format(record.get("format_version", FORMAT_VERSION), record_path)
        require(
            self.state or not record.get("has_state"),
            f"{self.folder} has lost its state-* folder and cannot resume; "
            "give it as train.init_from, with another train.out_dir",
        )

        self.base = None  # the config of the checkpoint that the run started from
        if self.state:
            require(record, f"{record_path} is missing; restore it or use another train.out_dir")
            self.base = from_hugging_face(record["base"]) if record["base"] else None
        elif init_from:
            start = find_folder(init_from)
            self.base = replace(read_config(start), eos_token_id=stop_tokens(start))
        self.tokenizer = self.find_tokenizer()
        self.model_config = self.resolve_model_config()
        self.record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "base": self.base and to_hugging_face(self.base),
            "model": to_hugging_face(self.model_config),
            "tokenizer": self.tokenizer.fingerprint,
            "settings": asdict(config),
            "has_state": bool(self.state),
        }
        if self.state:
            self.require_same(record)

    def find_tokenizer(self) -> Tokenizer:
        data = self.config.data
        name = data.tokenizer or (self.folder if self.state else self.config.train.init_from)
        if name is None and self.world.leads:
            size = self.config.model.get("vocab_size", ModelConfig.vocab_size)
            sample = tokenizer_sample(training_files(data), data.text_key)
            return train_tokenizer(iter(sample), size, self.folder / "tokenizer")
        name = name or self.folder / "tokenizer"  # the leader has just trained it
        tokenizer = load_tokenizer(Path(name) if Path(name).is_file() else find_folder(name, False))
        if tokenizer is None:
            raise UserError(f"{name} has no {' or '.join(MAIN_FILES)}; set data.tokenizer")
        return tokenizer

    def resolve_model_config(self) -> ModelConfig:
        given = self.config.model
        tokenizer = self.tokenizer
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
        context = config.max_position_embeddings
        require(
            block <= context,
            f"data.block_size ({block}) is over model.max_position_embeddings ({context})",
        )
        return config

    def require_same(self, record: dict[str, Any]) -> None:
        was = to_hugging_face(from_hugging_face(record["model"]))
        now = self.record["model"]
        hint = "change it back, or choose another train.out_dir"
        for key in ["layer_types", *was, *now]:
            if was.get(key) != now.get(key):
                change = f"model.{key}={was.get(key)}, not {now.get(key)}"
                raise UserError(f"the run in {self.folder} has {change}; {hint}")
        same = record["tokenizer"] == self.tokenizer.fingerprint
        require(same, f"the run in {self.folder} has another tokenizer; {hint}")

    def initial_model(self) -> Llama:
        """On the CPU, the same in every process. A saved state is loaded over it later."""
        settings = self.config.train
        cpu = torch.device("cpu")
        with torch.device("meta"):
            nbytes = sum(weight.nbytes for weight in Llama(self.model_config).parameters())
        require_memory(nbytes, cpu, "the model", "give the model section a smaller shape")
        torch.manual_seed(settings.seed)
        if self.state or self.base is None:
            return Llama(self.model_config)
        weights = read_weights(find_folder(settings.init_from))
        weights = rewire(weights, self.base, self.model_config, settings.init_kv)
        return build_model(self.model_config, weights, torch.float32, cpu)

    def export(self, model: Llama, folder: Path, notes: dict[str, str]) -> None:
        weights = gather_weights(model, self.world)
        if self.world.leads:
            finite = all(weight.isfinite().all() for weight in weights.values())
            require(finite, "the weights are not finite, and were not saved; lower train.lr")
            write_json(self.folder / "run.json", self.record)
            save_checkpoint(folder, self.model_config, weights, self.tokenizer, notes)

    def save(self, model: Llama, optimizer: torch.optim.AdamW, progress: dict[str, Any]) -> None:
        # The checkpoint goes first, so that it is never older than the state.
        self.export(model, self.folder, {"step": str(progress["step"])})
        save_state(self.folder, model, optimizer, progress, self.world)
        self.record["has_state"] = True
        if self.world.leads:
            write_json(self.folder / "run.json", self.record)

    def best_loss(self) -> float:
        """Read from the best weights' own header, so that the two can never disagree."""
        path = self.folder / "best" / "model.safetensors"
        if not (self.state and path.exists()):
            return math.inf
        with safe_open(path, "pt") as file:
            return float(file.metadata()["val_loss"])

    def save_best(self, model: Llama, step: int, loss: float) -> None:
        self.export(model, self.folder / "best", {"step": str(step), "val_loss": repr(loss)})
