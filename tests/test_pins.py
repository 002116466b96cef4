"""The pins suit the torch that users get from PyPI. A CPU build hides what that one requires."""

import re
import tomllib
from email import message_from_string
from urllib.error import HTTPError, URLError
from urllib.parse import urljoin
from urllib.request import urlopen

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

INDEX = "https://pypi.org/simple/torch/"
LINUX = {"platform_system": "Linux", "sys_platform": "linux", "python_version": "3.11", "extra": ""}


def pins():
    text = "".join(path.read_text() for path in ROOT.glob("requirements*.txt"))
    found = re.findall(r"^([\w-]+)==([\w.]+)", text, re.MULTILINE)
    return {canonicalize_name(name): version for name, version in found}


def fetch(url):
    try:
        with urlopen(url, timeout=60) as answer:
            return answer.read().decode()
    except HTTPError:
        raise
    except URLError as error:
        pytest.skip(f"PyPI cannot be reached: {error.reason}")


def check_pins(requirements):
    """Returns the names that were both required and pinned."""
    pinned, checked = pins(), set()
    for requirement in map(Requirement, requirements):
        name = canonicalize_name(requirement.name)
        if name in pinned and (not requirement.marker or requirement.marker.evaluate(LINUX)):
            assert pinned[name] in requirement.specifier, f"{requirement}, not {pinned[name]}"
            checked.add(name)
    return checked


def test_the_pins_suit_what_the_published_torch_requires():
    wheel = re.escape(f"torch-{pins()['torch']}-cp311-cp311-manylinux") + r"\w+x86_64\.whl"
    link = re.search(f'href="([^"]*{wheel})', fetch(INDEX))[1]
    metadata = message_from_string(fetch(urljoin(INDEX, link) + ".metadata"))  # PEP 658
    assert "triton" in check_pins(metadata.get_all("Requires-Dist"))


def test_every_dependency_is_pinned_within_its_range():
    ranges = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert len(check_pins(ranges)) == len(ranges)
    assert all(Requirement(each).specifier for each in ranges)
    assert "0.6.0" not in next(Requirement(r) for r in ranges if "safetensors" in r).specifier
