"""From what a user typed for a checkpoint to a folder on disk."""

import re
import sys
from pathlib import Path

from nanolook.errors import UserError, first_line, require

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
SMALL_FILES = ["*.json", "tokenizer.model", "chat_template.jinja"]


def newest_run() -> Path:
    runs = list(Path("out").glob("*/model.safetensors"))
    require(runs, "no run under out/; train one first, or give --ckpt a folder or a hub id")
    return max(runs, key=lambda path: path.stat().st_mtime).parent


def find_folder(name: str | Path | None, weights: bool = True) -> Path:
    """A folder, a file in one, a hub id (downloaded on first use), or None for the newest run."""
    if name is None:
        return newest_run()
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    is_hub_id = isinstance(name, str) and HUB_ID.fullmatch(name) and not name.startswith("out/")
    require(
        is_hub_id, f"{name}: no such folder; give a checkpoint's folder or a hub id, owner/name"
    )
    folder = download(str(name), SMALL_FILES + ["model*.safetensors"] * weights)
    if weights and not any(folder.glob("model*.safetensors")):
        folder = download(str(name), ["pytorch_model*.bin"])
    return folder


def download(hub_id: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils  # slow, and often unneeded

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns))
    except errors.GatedRepoError:
        cause = "is gated; accept its terms on huggingface.co, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "is neither a folder nor a model on the hub; check the name, or `hf auth login`"
    except errors.LocalEntryNotFoundError:
        cause = "is not downloaded and the hub cannot be reached; go online or give a folder"
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        cause = f"could not be downloaded ({first_line(error)}); try again or give a folder"
    raise UserError(f"{hub_id} {cause}")
