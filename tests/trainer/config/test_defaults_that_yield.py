import pytest

from anyrank.general_util.errors import UserError
from anyrank.trainer.config.compose import Composer
from tests.support import SMALL, config_of

TRANSFORMS = [
    f"data.{key}._target_=torchvision.transforms.ToTensor"
    for key in ("transform", "eval_transform")
]


def composed(folder, experiment, *overrides):
    (folder / "experiment").mkdir(exist_ok=True)
    (folder / "experiment/mine.yaml").write_text(f"# @package _global_\n{experiment}")
    composer = Composer([folder])
    return composer.resolve(composer.compose(["experiment=mine", *overrides]))


def test_only_the_key_itself_keeps_the_epochs_beside_max_steps(tmp_path):
    def epochs(experiment, *overrides):
        config = composed(tmp_path, experiment, "trainer.max_steps=25", *overrides)
        return config["trainer"]["max_epochs"]

    assert epochs("seed: 1", "run_dir=max_epochs_off") is None
    assert epochs("callbacks: {ramp: {_target_: mine.Ramp, max_epochs: 3}}") is None
    assert epochs("trainer: {max_epochs: 10}") == 10
    assert epochs("seed: 1", "trainer.max_epochs=10") == 10
    assert epochs("seed: 1", "trainer={max_epochs:10}") == 10


def test_a_transform_replaces_only_the_augmentation_that_nobody_asked_for(tmp_path, train):
    data = config_of("data=cifar10", *TRANSFORMS)["data"]
    assert (data["flip"], data["crop_padding"]) == (False, 0)
    assert composed(tmp_path, "data: {flip: true}", "data=cifar10", *TRANSFORMS)["data"]["flip"]
    with pytest.raises(UserError, match=r"data\.flip has no effect"):
        train(*SMALL, *TRANSFORMS)
    assert train(*SMALL, *TRANSFORMS, "data.flip=false", "data.crop_padding=0").status == "finished"
