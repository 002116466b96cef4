"""The shape of the source, which its readers rely on."""

from helpers import ROOT

PACKAGE = ROOT / "nanolook"


def test_the_package_links_to_the_roots_files():
    for name in "model.py kvcache.py lookahead.py train.py generate.py kernels".split():
        assert (PACKAGE / name).resolve() == ROOT.resolve() / name
