"""One description for each key, and what is made of them: the search, the schema and the page."""

import inspect
import json
import pkgutil
import re
import runpy
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path

import jsonschema
import pytest
import yaml

from anyrank.general_util.errors import UserError
from anyrank.trainer.config.keys import catalogue
from anyrank.trainer.config.schema import Settings, key_info
from anyrank.trainer.config.tree import leaves
from anyrank.trainer.runs.stored_run import open_run
from tests.support import EXAMPLES, ROOT, snapshot

CONF = ROOT / "conf"
GROUPS = "model data optimizer scheduler task dist engine logger experiment debug".split()  # noqa: SIM905
# What anyrank itself passes to the built-in targets.
FILLED_IN = """input_shape in_features num_classes num_outputs class_names knots table_rows
    vocab_size pad_token_id timm_config options run_dir start_step config params""".split()  # noqa: SIM905
ENTRY_KEYS = ("match", "max_ndim", "lr_scale", "start_step", "optimizer")


def as_global(path):
    text = path.read_text()
    content = yaml.safe_load(text)
    is_global = path.parent == CONF or text.startswith("# @package _global_")
    return content if is_global else {path.parent.name: content}


def settings_keys(kind=Settings, prefix=""):
    for key in (prefix + field.name for field in fields(kind)):
        yield key
        if is_dataclass(key_info(key).kind):
            yield from settings_keys(key_info(key).kind, f"{key}.")


def test_every_key_has_a_description_and_every_description_a_key():
    options = [path for group in GROUPS for path in (CONF / group).glob("*.yaml")]
    keys = {*GROUPS, *settings_keys(), *(f"param_groups.{name}" for name in ENTRY_KEYS)}
    keys |= {f"{path.parent.name}={path.stem}" for path in options}
    defaults = {}
    for path in [CONF / "config.yaml", *options]:
        for key, value in leaves(as_global(path), into=dict):
            node = key.removesuffix("._target_")
            if node != key and str(value).startswith("anyrank."):
                for name, given in inspect.signature(
                    pkgutil.resolve_name(value)
                ).parameters.items():
                    defaults |= {} if name in FILLED_IN else {f"{node}.{name}": given.default}
            if not key.startswith(("defaults", "hydra")) and (node == key or "." not in node):
                keys.add(key)
    internal = {"_label_", "scheduler.arguments", "trainer", "tensor_plan", "sweep"}
    assert set(catalogue()) == (keys | set(defaults)) - internal
    for key in defaults.keys() - keys - {"model.category_sizes"}:
        assert yaml.safe_load(catalogue()[key].default) == defaults[key], key
        assert catalogue()[key].name == ("task.weight" if key == "task.weight" else f"+{key}")


def test_a_description_is_whole_sentences_about_keys_that_exist():
    for key in catalogue().values():
        assert key.meaning.endswith("."), key.name
        assert key.meaning.count("`") % 2 == 0, key.name
        for named in re.findall(r"`((?:trainer|data|dist|engine|sweep)\.\w+)", key.meaning):
            assert named in catalogue(), key.name


@pytest.mark.parametrize(
    ("words", "first"),
    [
        ("accumulation", "trainer.micro_batch_size"),
        ("imbalance", "task.weight"),
        ("stratify", "data.stratify"),
        ("Early stopping", "trainer.patience"),
        ("mixed-precision", "trainer.precision"),
        ("learning rate", "optimizer.lr"),
        ("class weights", "task.weight"),
        ("seed", "seed"),
        ("cross validation", "data.folds"),
        ("normalization", "data.mean"),
        ("label_smoothing", "+task.label_smoothing"),
    ],
)
def test_a_search_begins_with_the_right_key(command, words, first):
    assert command("keys", *words.split()).splitlines()[0] == first


def test_keys_shows_defaults_within_the_terminals_width(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "90")
    output = command("keys")
    assert re.findall(r"^\S+", output, re.M) == [key.name for key in catalogue().values()]
    assert max(map(len, output.splitlines())) <= 90
    assert "Default: 0.9 with optimizer=sgd." in command("keys", "optimizer.momentum")
    with pytest.raises(UserError, match="no key has"):
        command("keys", "zzz")


@pytest.fixture
def validator(command):
    schema = json.loads(command("keys", "--schema"))
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_accepts_every_file_and_what_users_add(validator):
    paths = [CONF / "config.yaml", *CONF.glob("*/*.yaml"), *EXAMPLES.glob("conf/*/*.yaml")]
    for path in paths:
        validator.validate(as_global(path))
    for text in (
        "vars: {a: [1]}\nseed: ${vars.a}\ntrainer: {precision: '${vars.a}', max_steps: 1e5}",
        "model: {_target_: a.B, depth: [2, 2], mine: 1}\noptimizer: {lr: 1e-3, alpha: 0.9}",
        "scheduler: {_target_: a.B, T_0: 500}\ndist: {time: 60}\ndata: ${vars.data}",
        "data: {train: {a: {_target_: a.B}}, weights: {a: 1}, target: [a, b], positive: 1}",
    ):
        validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "traner: {max_epochs: 1}",
        "trainer: {max_epoch: 1}",
        "scheduler: {warmup_step: 1}",
        "phases: [{name: a, repeats: 2}]",
        "trainer: {max_epochs: three}",
        "trainer: {max_epochs: 1.5}",
        "trainer: {precision: fp8}",
        "trainer: {batch_size: null}",
        "optimizer: {lr: fast}",
        "freeze: head",
        "data: {mean: [a]}",
        "model: net",
    ],
)
def test_the_schema_flags_a_mistyped_key_or_a_wrong_type(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))


def test_the_reference_page_and_the_schema_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate_keys.py"))["contents"]().items():
        assert path.read_text() == text, "run: python docs/generate_keys.py"


def test_a_new_project_passes_its_own_test_and_schema(command, tmp_path):
    command("init", ".")
    experiment = Path("conf/experiment/first.yaml")
    schema = experiment.parent / re.search(r"\$schema=(\S+)", experiment.read_text())[1]
    jsonschema.validate(yaml.safe_load(experiment.read_text()), json.loads(schema.read_text()))
    runpy.run_path("test_first.py")["test_the_first_experiment_learns"](tmp_path)
    assert open_run(tmp_path / "run").metrics["test/acc"] > 0.9
    assert sys.modules["model"].__file__ == str(tmp_path / "model.py")


@pytest.mark.parametrize("name", ["new/README.md", "new/conf/schema.json", "new/conf", "new"])
def test_init_writes_nothing_if_a_file_is_in_its_way(command, project, tmp_path, name):
    project(name, "mine")
    before = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=f"{name} exists already"):
        command("init", "new")
    assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == before
