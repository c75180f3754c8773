"""Configs that would never end are refused, in a process that is short of memory and time."""

import json
import shutil
import sys

import pytest
import yaml

from anyrank.trainer.config.limits import MAX_DEPTH, load_yaml
from tests.support import ROOT, config_of

ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
YAML = {
    "aliases": (ALIASES, "expands to over"),
    "merges": (
        "a0: &a0 {x: 1}\n"
        + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
        "expands to over",
    ),
    "text": (f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 10**4}]", "expands to over"),
    "references": ("a: " + "${seed}" * 10**5, "expands to over"),
    "anchor": ("a: &a [*a]", "expands to over"),
    "brackets": ("a: " + "[" * 10**5 + "]" * 10**5, "nest"),  # Newer libyamls refuse it first.
    "dashes": ("- " * 10**5 + "x", "levels deep"),
    "chain": (
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100)),
        "levels deep",
    ),
}
HYDRA = {
    "itself": ("defaults: [itself]", "includes itself"),
    "twice0": ("defaults: [twice1@a, twice1@b]", "include too much"),
    "copies": (f"defaults: [{', '.join(f'large@c{n}' for n in range(40))}]", "include too much"),
    "parent": ("a:\n  b: ${vars}", "vars"),
    "doubling": (
        "a0: x\n" + "".join(f"a{n + 1}: ${{.a{n}}}${{.a{n}}}\n" for n in range(40)),
        "expands to over",
    ),
    "lists": (
        "a0: [x]\n" + "".join(f"a{n + 1}: ['${{..a{n}}}', '${{..a{n}}}']\n" for n in range(25)),
        "expands to over",
    ),
}
PROGRAM = """
import json, resource, sys, time
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
from anyrank.general_util.errors import UserError
from anyrank.trainer.cli import _dispatch
from anyrank.trainer.runs.stored_run import open_run

def refusal(function, *arguments):
    start = time.process_time()
    try:
        function(*arguments)
    except UserError as error:
        return str(error), time.process_time() - start

results = {o: refusal(_dispatch, ["train", *o.split(), "-cd=conf"]) for o in sys.argv[1:]}
results |= {run.name: refusal(open_run, run) for run in Path("runs").iterdir()}
Path("results.json").write_text(json.dumps(results))
"""


@pytest.mark.cold
def test_endless_configs_are_refused_within_1_gb_and_10_s(project, spawn, tmp_path):
    expected = {"+vars=" + "[0," * 2000 + "0" + "]" * 2000: "levels deep"}
    expected["+vars" + ".a" * 2000 + "=1"] = "250 characters"
    expected["+vars" + ".a" * 40 + "=1"] = "levels deep"
    project("conf/vars/large.yaml", "".join(f"k{n}: 1\n" for n in range(10_000)))
    expected["+vars=large seed=-1"] = (
        "seed must be"  # It is within the limits, and must not take long.
    )
    for name, (text, message) in (YAML | HYDRA).items():
        project(f"conf/vars/{name}.yaml", text)
        expected[f"+vars={name}"] = message
    for n in range(1, 30):
        project(f"conf/vars/twice{n}.yaml", f"defaults: [twice{n + 1}@a, twice{n + 1}@b]")
    project("conf/vars/twice30.yaml", "x: 1")
    overrides = list(expected)
    stored = {name: ("config.yaml", *case) for name, case in YAML.items()}
    stored["json"] = "run.json", "[" * 10**5, "levels deep"
    for name, (file, text, message) in stored.items():
        # With checkpoints, run.json would be rebuilt rather than refused.
        bare = shutil.ignore_patterns("checkpoints")
        shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "runs" / name, ignore=bare)
        project(f"runs/{name}/{file}", text)
        expected[name] = message
    spawn(sys.executable, "-c", PROGRAM, *overrides).finish()
    for case, (message, seconds) in json.loads((tmp_path / "results.json").read_text()).items():
        assert expected.pop(case) in message, case[:50]
        assert seconds < 10, case[:50]
    assert not expected


def test_aliases_and_nesting_within_the_limits_work():
    text = "a: &a {x: [1, 2]}\nb: {<<: *a, y: *a}"
    assert load_yaml(text, max_values=21) == yaml.safe_load(text)
    with pytest.raises(ValueError, match="over 20 keys"):
        load_yaml(text, max_values=20)
    nested = "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)
    assert config_of(f"+vars={nested}")["vars"] == yaml.safe_load(nested)
