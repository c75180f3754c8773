"""A node means what it means to hydra.utils.instantiate."""

import json
import pickle
import traceback

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig

from anyrank.general_util.errors import UserError
from anyrank.trainer.config.compose import Composer
from anyrank.trainer.config.identity import identity
from anyrank.trainer.config.targets import arguments_of, build


def echo(*args, **kwargs):
    return args, kwargs


def named(name="default", width: int = 1, flag=True, text="", num_classes=None):
    return [name, width, flag, text, num_classes]


def nameless(width=1):
    return width


def broken():
    raise KeyError("mine")


class Base:
    def __init__(self, name="default"):
        self.name = name


class Derived(Base):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


def node(target, **arguments):
    return {"_target_": f"{__name__}.{target}", **arguments}


def composed(*overrides):
    composer = Composer(["conf"])
    return json.loads(json.dumps(composer.resolve(composer.compose(overrides))))


@pytest.mark.parametrize(
    "config",
    [
        node("echo", _args_=[1, node("nameless", width=2)], key=3),
        node("echo", _recursive_=False, head=node("broken")),
        node("echo", inner=node("echo", _recursive_=False, head=node("broken"))),
        node("echo", _convert_="none", sizes=[1, 2]),
        node("echo", _convert_="partial", sizes=[1, {"a": node("nameless")}]),
        node("echo", inner=node("named", name="kept"), name="kept too"),
    ],
)
def test_a_node_builds_as_with_hydra(config):
    assert build(config, "data.train") == instantiate(config)


def test_containers_are_plain_unless_the_node_asks_for_hydras():
    assert type(build(node("echo", sizes=[1]), "model")[1]["sizes"]) is list
    assert type(build(node("echo", sizes=[1], _convert_="none"), "model")[1]["sizes"]) is ListConfig
    assert type(build(node("echo", a={}, _recursive_=False), "model")[1]["a"]) is DictConfig


def test_anyranks_objects_reach_the_target_untouched():
    groups, config = [{"params": [torch.zeros(1)]}], {"text": "${unknown}"}
    assert build(node("echo"), "optimizer", groups)[0][0] is groups
    assert build(node("named"), "logger", text=config)[3] is config
    layer = build({"_target_": "torch.nn.Linear", "_args_": [4, 3]}, "model", in_features=9)
    assert layer.weight.shape == (3, 4)


@pytest.mark.parametrize("text", ["${a}", r"C:\${a}\\${b", "$ {a} \\"])
def test_resolved_text_is_not_resolved_again(text):
    built = build(node("echo", text=text, deep={"a": [text, node("echo", b=text)]}), "model")
    assert built[1] == {"text": text, "deep": {"a": [text, ((), {"b": text})]}}


def test_a_partial_is_completed_with_what_anyrank_passes(project):
    project("conf/optimizer/my.yaml", "_target_: torch.optim.SGD\n_partial_: true\nparams: ???")
    config = composed("optimizer=my", "+optimizer.lr=0.5")
    optimizer = build(config["optimizer"], "optimizer", [torch.zeros(1, requires_grad=True)])
    assert (type(optimizer), optimizer.param_groups[0]["lr"]) == (torch.optim.SGD, 0.5)
    collate = build(node("echo", _partial_=True, _args_=[1], pad=0), "data.collate")
    assert pickle.loads(pickle.dumps(collate))("batch") == ((1, "batch"), {"pad": 0})
    assert build(node("echo", act=node("nameless", _partial_=True)), "model")[1]["act"](5) == 5


@pytest.mark.parametrize("config", [node("broken"), node("echo", parts=[node("broken")])])
def test_a_users_exception_keeps_its_type_and_traceback(config):
    with pytest.raises(KeyError, match="mine") as caught:
        build(config, "model")
    assert traceback.extract_tb(caught.tb)[-1].name == "broken"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (node("echo", head=node("nameles")), "model.head._target_=.*\n.*nameless"),
        (node("echo", head=node("nameless", depth=1)), "model.head: .*depth"),
        (node("echo", head={"_target_": "torch.nn.Dropout", "p": 2}), "between 0 and 1"),
        (node("echo", _args_=3), "_args_"),
    ],
)
def test_a_mistake_in_a_node_names_its_key(config, message):
    with pytest.raises(UserError, match=message):
        build(config, "model")


def test_args_are_never_dropped_in_silence():
    with pytest.raises(UserError, match=r"optimizer\._args_"):
        build(node("echo", _args_=[1]), "optimizer", [])
    with pytest.raises(UserError, match=r"task\._args_"):
        arguments_of(node("echo", _args_=[1]), "task")


def test_a_name_reaches_the_target_only_if_the_user_wrote_it_and_it_is_asked_for(project):
    project("conf/model/wide.yaml", f"_target_: {__name__}.named")
    config = composed("model=wide", "task=custom", f"task._target_={__name__}.echo")
    assert build(config["model"], "model")[0] == "default"
    assert build(config["task"], "task") == ((), {})
    earlier_release = {**config, "model": node("named", name="wide")}
    assert identity(config) == identity(earlier_release)
    assert build(composed("model=wide", "+model.name=wide")["model"], "model")[0] == "wide"
    swapped = composed("model=linear", f"model._target_={__name__}.named")
    assert build(swapped["model"], "model")[0] == "default"
    assert build(node("nameless", name="label"), "model") == 1
    assert build(node("echo", name="label"), "model") == ((), {})
    assert build(node("Derived", name="mine"), "model").name == "mine"


@pytest.mark.parametrize(("label", "name"), [([], "default"), (["model.name=mine"], "mine")])
def test_a_copy_of_the_model_node_builds_as_the_model_does(project, label, name):
    project("conf/task/paired.yaml", f"_target_: {__name__}.echo\nreference: ${{model}}")
    config = composed("task=paired", "model=custom", f"model._target_={__name__}.named", *label)
    assert build(config["task"], "task", num_classes=7)[1] == {"reference": [name, 1, True, "", 7]}
    net = build(composed("task=paired")["task"], "task", input_shape=(1, 12, 12), num_classes=3)
    assert net[1]["reference"](torch.zeros(2, 1, 12, 12)).shape == (2, 3)


def test_text_becomes_a_number_where_the_target_asks_for_one():
    built = build(node("named", width="3", flag="false", text="007"), "data.train")
    assert built[1:4] == [3, False, "007"]
