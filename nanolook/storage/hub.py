"""Finds or downloads the folder of the checkpoint that a user named."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from nanolook.errors import UserError, first_line, require
from nanolook.storage.paths import user_path
from nanolook.storage.weights import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    SMALL_FILES,
    VALUE_HEAD_FILES,
    named_weights,
    own_files,
    weight_source,
)
from nanolook.text import byte_pairs
from nanolook.text.declared import MAIN_FILES, MORE_TEMPLATES, UNREAD_FILES

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./+-]+)?")  # with a branch, tag or commit after @
_TIMEOUT = 20  # seconds, for the hub's first answer
_TIMEOUT_IF_CACHED = 3


def find_folder(name: str | Path | None, weights: bool = True) -> Path:
    """`name` is a folder, one of its checkpoint's files, a hub id, or None for the newest run."""
    if name is None:
        runs = list(Path("out").glob("*/model.safetensors"))
        require(runs, "no run under out/; train one first, or give --ckpt a folder or a hub id")
        return max(runs, key=lambda path: path.stat().st_mtime).parent
    path = user_path(name)
    if path.exists():
        return path if path.is_dir() else _folder_of(path)
    is_hub_id = isinstance(name, str) and HUB_ID.fullmatch(name) and not name.startswith("out/")
    require(
        is_hub_id, f"{name}: no such folder; give a checkpoint's folder or a hub id, owner/name"
    )
    return _from_hub(str(name), weights)


def at_revision(name: str | Path | None, revision: str | None) -> str | Path | None:
    if revision is None:
        return name
    is_plain_id = isinstance(name, str) and "@" not in name and not user_path(name).exists()
    require(is_plain_id and HUB_ID.fullmatch(str(name)), "a revision needs a hub id, owner/name")
    require(HUB_ID.fullmatch(f"{name}@{revision}"), f"{revision!r} is not a branch, tag or commit")
    return f"{name}@{revision}"


def _folder_of(file: Path) -> Path:
    """A file stands for its folder only if it is one that loading the folder would read."""
    folder = file.parent
    with suppress(UserError):  # the folder may hold no weights that we read
        if file.name in (*SMALL_FILES, "run.json"):
            return folder
        if file in own_files(folder) or file == weight_source(folder):
            return folder
    raise UserError(
        f"{file} is not what a checkpoint's folder is read from; give a folder that holds "
        "config.json, and the weights as model.safetensors or pytorch_model.bin"
    )


def _from_hub(hub_id: str, weights: bool) -> Path:
    """The hub's newest files or, if it fails, those that were downloaded before."""
    from huggingface_hub import errors, utils  # slow to import, and a folder never needs them

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    name, _, revision = hub_id.partition("@")
    download = partial(huggingface_hub.snapshot_download, name, revision=revision or None)
    cached = _cached(download, weights)
    try:
        # A download has no timeout, so first check that the hub answers. A refusal counts too.
        with suppress(errors.HfHubHTTPError):
            timeout = _TIMEOUT_IF_CACHED if cached else _TIMEOUT
            huggingface_hub.model_info(name, revision=revision or None, timeout=timeout)
        return _download(download, weights)
    except UserError:
        raise
    except errors.GatedRepoError:
        cause = "is gated; accept its terms on huggingface.co, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "is neither a folder nor a model on the hub; check the name, or `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = "names no branch, tag or commit of that model; check the revision"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        cause = "is not downloaded and the hub cannot be reached; go online or give a folder"
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        cause = (
            f"could not be fetched from the hub ({first_line(error)}); try again or give a folder"
        )
    if cached is None:
        raise UserError(f"{hub_id} {cause}")
    return cached


def _download(download: Callable[..., Any], weights: bool) -> Path:
    """Fetches only the files that loading reads, since a model may be there in several formats."""
    usual = ["model*.safetensors*", *ADAPTER_FILES, *VALUE_HEAD_FILES] if weights else []
    folder = Path(download(allow_patterns=[*SMALL_FILES, MORE_TEMPLATES, *usual]))
    if not any((folder / file).exists() for file in MAIN_FILES):
        download(allow_patterns=[*byte_pairs.FILES, *UNREAD_FILES])
    if weights and (named := named_weights(folder)):
        download(allow_patterns=[named.partition(".safetensors")[0] + "*.safetensors*"])
    elif weights and not any(folder.glob("model*.safetensors")):
        download(allow_patterns=["pytorch_model*.bin*"])
    return folder


def _cached(download: Callable[..., Any], weights: bool) -> Path | None:
    """An earlier download, if it is complete."""
    # A model would run without these files, but wrongly. The library knows if the hub has them.
    needed = ["tokenizer_config.json", "chat_template.jinja", MORE_TEMPLATES, ADAPTER_CONFIG]
    if weights:
        needed += ["config.json", "generation_config.json"]
    with suppress(Exception):  # whatever is wrong with it, the hub is asked next
        folder = Path(download(allow_patterns=needed, local_files_only=True))
        if weights:
            own_files(folder)
        return folder
    return None
