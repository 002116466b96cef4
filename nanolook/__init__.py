"""A small, hackable Llama with KV sharing and lookahead decoding.

In a checkout, model.py, kvcache.py, lookahead.py, train.py, generate.py, kernels/, configs/ and
examples/ here are links to those at the root.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if not (Path(__file__).parent / "kernels").is_dir():
    raise ImportError(
        "nanolook/kernels should be a link to ../kernels, and this checkout has lost its links; "
        "clone it with `git clone -c core.symlinks=true`"
    )

if TYPE_CHECKING:
    from nanolook.loaded import load as load
else:

    def __getattr__(name: str) -> object:
        """`load` brings torch with it, which --help should not wait for."""
        if name != "load":
            raise AttributeError(f"module 'nanolook' has no attribute '{name}'")
        from nanolook.loaded import load

        return load
