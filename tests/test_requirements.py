"""The package's bounds, against the two sets of versions that are tested."""

import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from anyrank.general_util.distributed.failure import MISTAKE, Failure
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def lowest(lines):
    requirements = [Requirement(text) for line in lines if (text := line.partition("#")[0])]
    return {
        requirement.name: Version(bound.version)
        for requirement in requirements
        for bound in requirement.specifier
        if bound.operator in (">=", "==")
    }


def test_the_oldest_environment_has_exactly_the_lower_bounds():
    extras = PROJECT["optional-dependencies"]
    declared = lowest(PROJECT["dependencies"] + extras["vision"])
    assert lowest((ROOT / "requirements.txt").read_text().splitlines()).keys() == declared.keys()
    declared |= lowest(extras["tables"] + extras["text"] + extras["timm"])
    assert lowest((ROOT / "requirements-oldest.txt").read_text().splitlines()) == declared


def test_nothing_that_anyrank_requires_could_make_pip_replace_torch():
    seen, waiting = set(), [Requirement(line) for line in PROJECT["dependencies"]]
    while waiting:
        requirement = waiting.pop()
        if requirement.name == "torch":
            assert all(version in requirement.specifier for version in ("2.7.0", "2.11.0", "9.0"))
        elif requirement.name not in seen:
            seen.add(requirement.name)
            own = map(Requirement, metadata.requires(requirement.name) or [])
            waiting += [r for r in own if not r.marker or r.marker.evaluate({"extra": ""})]
    assert {"deepspeed", "pydantic"} <= seen


def test_the_advice_for_a_missing_torchvision_keeps_torch():
    failure = Failure.of(ModuleNotFoundError(name="torchvision"), 0, 1)
    assert failure.status == MISTAKE
    assert failure.message.endswith(f"pip install torchvision torch=={metadata.version('torch')}")
