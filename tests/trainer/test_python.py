"""anyrank from Python: dicts, DataFrames, objects, sweeps and a real notebook kernel."""

import copy
import gc
import json
import os
import re
import signal
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import anyrank
from tests.support import EXAMPLES, ROOT, run_command

pd = pytest.importorskip("pandas")
RECIPE = {
    "optimizer": {"_target_": torch.optim.SGD, "lr": 0.1, "momentum": 0.9},
    "scheduler": "constant",
    "trainer": {"max_epochs": 2, "batch_size": 8, "device": "cpu", "plot": False},
    "trainer.precision": "fp32",
    "data.shuffle": False,
}
TABLE = {"model": "linear", "trainer.max_epochs": 2, "trainer.plot": False, "data.target": "y"}


class Net(nn.Module):
    def __init__(self, slope=0.1, num_classes=3):
        super().__init__()
        self.body, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6)
        self.head, self.slope, self.calls = nn.Linear(6, num_classes), slope, 0

    def forward(self, inputs):
        self.calls += self.training
        return self.head(F.leaky_relu(self.norm(self.body(inputs)), self.slope))


class Interrupt(anyrank.Callback):
    def after_step(self, run):
        if run.step == 2:
            os.kill(os.getpid(), signal.SIGINT)


def seeded(seed=0, kind=Net, **arguments):
    torch.manual_seed(seed)
    return kind(**arguments)


def samples(count=32, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def plain_loop(model, loss=F.cross_entropy, lr=0.1, epochs=2):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr, momentum=0.9)
    for _ in range(epochs):
        for inputs, targets in DataLoader(samples(), 8):
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
    return model


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


def table(count=120):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=count), 7: rng.normal(size=count)})
    frame["kind"] = pd.Categorical(rng.choice(["a", "b", "NA"], count))
    frame["mixed"] = [[1, "two", None][n % 3] for n in range(count)]
    frame["y"] = np.where(frame["x"] + (frame["kind"] == "a") > 0.3, "<b>yes</b>", "no")
    return frame.set_axis(rng.permutation(count) + 500)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fit(model, more=(), call=anyrank.train, **objects):
        objects.setdefault("data", {"train": samples(), "val": samples(16, 1)})
        return call(RECIPE | {"run_dir": "run"} | dict(more), model=model, **objects)

    return fit


def test_a_run_on_objects_equals_the_plain_loop_and_gives_the_module_back_as_it_was(fit):
    def penalised(model):  # It reaches the module by a variable, which a copy would not follow.
        weight = model.head.weight
        return lambda outputs, labels: F.cross_entropy(outputs, labels) + weight.square().sum()

    net, expected, seen = seeded().eval(), seeded(), []
    for model in (net, expected):
        model.body.bias.requires_grad_(False)
    hook = net.register_forward_hook(lambda *_: seen.append(1))
    parts, state = [*net.modules(), *net.parameters()], torch.get_rng_state()
    run = fit(net, {"freeze": ["norm.bias"]}, task=penalised(net))
    assert torch.get_rng_state().equal(state)
    expected.norm.bias.requires_grad_(False)
    assert_same(net, plain_loop(expected, penalised(expected)))
    assert list(map(id, parts)) == list(map(id, [*net.modules(), *net.parameters()]))
    assert [name for name, p in net.named_parameters() if not p.requires_grad] == ["body.bias"]
    assert not net.training
    assert net.calls == 8
    assert all(p.grad is None and not p._post_accumulate_grad_hooks for p in net.parameters())
    hook.remove()
    assert seen
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in net.modules())
    assert not [path for path in run.path.rglob("*") if path.suffix in (".pkl", ".pt")]


def test_a_layer_that_is_held_in_eval_mode_stays_so(fit):
    net, expected = seeded(), seeded()
    for model in (net, expected):
        model.norm.eval()
    fit(net)
    assert_same(net, plain_loop(expected))
    with pytest.raises(anyrank.RunError, match=r"model\.attributes"):
        fit(seeded())


def test_a_run_keeps_its_model_whatever_becomes_of_the_module(fit, capsys):
    net, (inputs, labels) = seeded(), samples(16, 1).tensors
    run = fit(net, task=nn.CrossEntropyLoss())
    expected = net.eval()(inputs).detach()
    net.slope, net.head = 5, nn.Linear(6, 9)
    nn.init.zeros_(net.body.weight)
    capsys.readouterr()
    loss = F.cross_entropy(expected, labels).item()
    assert run.evaluate()["val/loss"] == pytest.approx(loss, abs=1e-6)
    for given in (run, run.path, f"file://{run.path}"):
        torch.testing.assert_close(anyrank.load_model(given)(inputs), expected)
    moved = anyrank.load_run(run.path.rename("moved"))
    assert moved.evaluate()["val/loss"] == pytest.approx(loss, abs=1e-6)
    rows = moved.predict(list(inputs))
    assert [int(row["label"]) for row in rows] == expected.argmax(1).tolist()
    assert capsys.readouterr() == ("", "")


def test_a_sweep_on_objects_opens_by_its_folder_and_takes_named_sets(fit):
    data = {"train": samples(), "val": {"near": samples(16, 1), "far": list(samples(16, 2))}}
    runs = fit(seeded(), {"optimizer.lr": [0.01, 0.1]}, anyrank.sweep, data=data)
    assert {"val/near/loss", "val/far/loss"} <= runs.best.metrics.keys()
    assert_same(anyrank.load_model(runs.path), anyrank.load_model(runs.best))


def test_the_same_call_resumes_with_the_module_that_it_has_trained(fit):
    net = seeded()
    with pytest.raises(KeyboardInterrupt):
        fit(net, {"callbacks": {"stop": Interrupt}})
    assert_same(net, seeded())
    assert fit(net).record["attempts"][-1]["start_step"] in (2, 3)
    shorter = fit(net)
    assert len(shorter.record["attempts"]) == 2
    assert_same(net, plain_loop(seeded()))
    fit(net, {"trainer.max_epochs": 3})
    assert_same(net, plain_loop(seeded(), epochs=3))
    with pytest.raises(anyrank.RunError, match="trained further"):
        shorter.evaluate()
    fit(fresh := seeded(), {"trainer.max_epochs": 3})
    assert_same(fresh, net)
    fit(net, {"run_dir": "further"})  # Another run starts from the weights that it is given.
    assert_same(net, plain_loop(plain_loop(seeded(), epochs=3)))


def test_a_changed_object_is_noticed(fit, monkeypatch):
    def scaled(factor):
        return lambda outputs, labels: F.cross_entropy(outputs * factor, labels)

    other, frozen, hooked = samples(), seeded(), seeded()
    hooked.head.register_forward_hook(lambda _layer, _inputs, outputs: outputs * 2)
    other.tensors[0][5, 0] += 1
    frozen.head.requires_grad_(False)
    fit(seeded(), task=scaled(1))
    for model, changed, message in [
        (seeded(1), {}, "only by a random draw.*'model.weights'"),
        (seeded(slope=0.2), {}, "model.attributes"),
        (frozen, {}, "model.attributes"),
        (hooked, {}, "model.attributes"),
        (seeded(), {"task": scaled(2)}, "code has changed.*factor"),
        (seeded(), {"task": nn.CrossEntropyLoss()}, "task.name"),
        (seeded(), {"data": {"train": other, "val": samples(16, 1)}}, "data has changed"),
    ]:
        before = copy.deepcopy(model)
        with pytest.raises(anyrank.RunError, match=message):
            fit(model, **{"task": scaled(1)} | changed)
        assert_same(model, before)
    weights = anyrank.load_run("run").config["model"]["weights"]
    assert fit(seeded(1), {"model.weights": weights}, task=scaled(1)).status == "finished"


def test_a_class_that_was_defined_again_with_other_code_is_noticed(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))

    def net_with(activation):
        cell = (
            f"class Net(Linear):\n def forward(self, x): return super().forward(x).{activation}()"
        )
        exec(f"from torch.nn import Linear\n{cell}", vars(notebook))
        return seeded(kind=notebook.Net, in_features=4, out_features=3)

    fit(first := net_with("relu"))
    assert fit(net_with("relu")).status == "finished"
    trained = net_with("tanh")
    trained.load_state_dict(first.state_dict())
    for model in (net_with("tanh"), trained):
        with pytest.raises(anyrank.RunError, match=r"code has changed.*class Net"):
            fit(model)
    run = fit(net_with("tanh"), {"trainer.max_epochs": 3, "allow_changed_code": True})
    assert run.evaluate() == pytest.approx(run.metrics)


def test_an_unseeded_draw_is_no_input_but_weights_that_were_set_are(fit):
    torch.manual_seed(2**63 + 1)  # As in a process that nobody has seeded.
    fit(first := Net())
    second = Net()
    assert len(fit(second).record["attempts"]) == 1
    assert_same(second, first)
    loaded, shifted, zeroed = Net(), Net(), Net()
    loaded.load_state_dict(Net().state_dict())
    shifted.body.weight.data += 1
    zeroed.head.bias.data.zero_()
    for model in (loaded, shifted, zeroed):
        with pytest.raises(anyrank.RunError, match=r"model\.weights"):
            fit(model)


SCRIPT = """
import os, sys, torch, anyrank
from torch import nn
torch.seed()
class Net(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs) * 2
class Kill(anyrank.Callback):
    def after_step(self, run):
        if run.step == 3 and sys.argv[1:]:
            os.kill(os.getpid(), 9)
data = torch.utils.data.TensorDataset(torch.eye(8), torch.arange(8) % 2)
keys = {"run_dir": "run", "callbacks": {"kill": Kill}, "trainer": {"max_epochs": 4, "plot": False}}
keys["trainer.checkpoint_every"] = 1
net = Net(nn.Linear(8, 4), nn.Linear(4, 2))
anyrank.train(keys, model=net, data=data, task=lambda a, b: nn.functional.cross_entropy(a, b))
"""


def test_a_new_process_goes_on_with_the_run_of_a_killed_one(spawn, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    spawn(sys.executable, "script.py", "kill").finish("failure")
    assert "Resuming from step" in spawn(sys.executable, "script.py").finish()


def test_lazy_layers_streams_and_functions_that_hold_layers(fit):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LazyLinear(3)
            self.apply_layer = lambda inputs: self.layer(inputs)

        def forward(self, inputs):
            return self.apply_layer(inputs)

    class Stream(IterableDataset):
        position = 0

        def __iter__(self):
            while self.position < 32:
                self.position += 1
                yield samples()[self.position - 1]

    more = {"data.num_classes": 3, "data.shuffle": None, "trainer.max_steps": 4}
    more["trainer.max_epochs"] = None
    runs = [fit(net := Tied(), more, data=Stream()), fit(net, more, data=Stream())]
    assert [len(run.record["attempts"]) for run in runs] == [1, 1]
    assert_same(
        net.layer, plain_loop(seeded(kind=nn.Linear, in_features=4, out_features=3), epochs=1)
    )
    with pytest.raises(anyrank.RunError, match="Make that function a method"):
        anyrank.load_model(runs[0])


def test_what_cannot_work_is_refused_with_the_fix(fit, tmp_path, capfd):
    net = seeded()
    penalty = nn.Sequential(net)
    for more, objects, message in [
        ({"dist.nproc": 2}, {}, "another rank.*\\n.*_target_=module.Name"),
        ({"+model.width": 2}, {}, "model= and the override of model.width"),
        ({}, {"data": DataLoader(samples())}, "DataLoader's .dataset"),
        ({}, {"data": samples().tensors}, "TensorDataset"),
        ({}, {"data": {"valid": samples()}}, "train, val and test"),
        ({}, {"task": penalty}, "anyrank.Task"),
        ({"task": {"_target_": "lab.Distill", "teacher": "${model}"}}, {}, "teacher as an"),
        ({"data.transform": nn.ReLU()}, {}, "cannot be imported by a name"),
    ]:
        with pytest.raises(anyrank.RunError, match=message):
            fit(net, more, **objects)
    assert os.listdir(tmp_path) == []
    run = fit(net)
    for command in (["evaluate", run.path], ["resume", run.path, "trainer.max_epochs=3"]):
        assert run_command(*command) == 2
        assert re.search(r"data=custom data\.\w+\._target_=module", capfd.readouterr().err)
    assert anyrank.load_run(run.path).status == "finished"


def test_nested_dicts_and_classes_are_the_overrides_that_they_spell(fit):
    nested = {"model": {"_target_": Net, "slope": 0.3}, "data": {"train": samples}}
    run = fit(None, nested | {"task": {"name": "classification"}, "vars": {"a": [1]}}, data=None)
    assert run.config["optimizer"]["_target_"] == "torch.optim.SGD"
    assert run.config["vars"] == {"a": [1]}
    assert_same(anyrank.load_model(run), plain_loop(seeded(slope=0.3)))


def test_each_job_of_a_sweep_starts_from_the_module_as_it_was_passed(fit):
    net, rates = seeded(), [0.1, 1e-4]
    runs = fit(net, {"optimizer.lr": rates}, anyrank.sweep)
    assert_same(net, seeded())
    for run, rate in zip(runs, rates, strict=True):
        assert_same(anyrank.load_model(run), plain_loop(seeded(), lr=rate))
    assert runs.best is max(runs, key=lambda run: run.metrics["val/acc"])
    again = fit(net, {"optimizer.lr": rates}, anyrank.sweep)
    assert [run.record for run in again] == [run.record for run in runs]


def test_the_best_of_a_cross_validation_has_the_best_mean(fit, monkeypatch):
    keys = {"optimizer.lr": [0.1, 0.01], "data.folds": 2, "data.fold": range(2)}
    keys["optimized_metric"] = "val/loss"
    for run, loss in zip(
        fit(seeded(), keys, anyrank.sweep, data=samples()), [1, 9, 4, 3], strict=True
    ):
        record = run.record | {"metrics": run.metrics | {"val/loss": loss}}
        (run.path / "run.json").write_text(json.dumps(record))
    runs = fit(seeded(), keys, anyrank.sweep, data=samples())
    assert runs.best is runs[3]
    assert "3.5000" in runs._repr_html_()


@pytest.mark.extended
def test_ten_runs_grow_neither_memory_nor_threads(fit):
    def state_after(numbers):
        for number in numbers:
            data, net = samples(), Net(num_classes=3)
            net.ballast = nn.Parameter(torch.zeros(2**18), requires_grad=False)
            fit(net, {"run_dir": f"run{number}"}, data=data)
        tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter))
        size = sum(tensor.numel() for tensor in tensors if not tensor.is_meta)
        left = [weakref.ref(data), weakref.ref(net)]
        del data, net
        gc.collect()
        assert [reference() for reference in left] == [None, None]
        return size, threading.active_count(), len(os.listdir("/dev/fd")), sys.getallocatedblocks()

    gc.collect()
    *before, blocks = state_after(range(2))
    *after, more_blocks = state_after(range(2, 12))
    assert after == before
    assert more_blocks - blocks < 5000


def test_a_dataframe_is_stored_so_that_every_command_works_on_the_moved_run(fit, capfd, tmp_path):
    frame = table()
    run = anyrank.train(TABLE | {"run_dir": "run"}, data={"train": frame[:90], "val": frame[90:]})
    assert run.record["data"]["sizes"] == {"train": 90, "val": 30}
    found = run.predict(frame[90:].drop(columns="y"))
    assert found.index.equals(frame.index[90:])
    assert (found["label"] == frame["y"][90:]).mean() == pytest.approx(run.metrics["val/acc"])
    right = (found["label"] == frame["y"][90:])[10:]
    assert run.evaluate(frame[100:])["test/acc"] == pytest.approx(right.mean())

    files = sorted(os.listdir("run"))
    with pytest.raises(anyrank.RunError, match="data has changed"):
        anyrank.train(TABLE | {"run_dir": "run"}, data={"train": frame[:80], "val": frame[90:]})
    with pytest.raises(anyrank.RunError, match="no column"):
        anyrank.train(TABLE | {"run_dir": "other", "data.target": "z"}, data=frame)
    assert (sorted(os.listdir("run")), os.listdir()) == (files, ["run"])

    folder = run.path.rename("moved")
    assert anyrank.load_run(folder).evaluate() == pytest.approx(run.metrics)
    assert run_command("fork", folder, "--step", "1", "run_dir=fork") == 0
    assert run_command("resume", folder, "trainer.max_epochs=3", "dist.nproc=2") == 0
    assert anyrank.load_run("fork").metrics == run.metrics


def test_a_dataframe_labels_a_folder_of_images(fit):
    os.mkdir("photos")
    frame = pd.DataFrame({"file": [f"{n}.png" for n in range(24)], "y": ["dark", "light"] * 12})
    for n, name in enumerate(frame["file"]):
        Image.new("RGB", (8, 8), (n % 2 * 200, n, 0)).save(f"photos/{name}")
    keys = TABLE | {"data": "image_folder", "data.root": "photos", "data.image_size": 8}
    run = anyrank.train(keys, data=frame[:20])
    assert run.record["data"]["classes"] == ["dark", "light"]
    assert run.evaluate(frame[20:])["test/count"] == 4


def test_a_sweep_over_a_dataframe_runs_its_jobs_as_the_command_does(fit):
    keys = TABLE | {"run_dir": "sweep", "model": ["linear", "mlp"], "trainer.max_epochs": 1}
    runs = anyrank.sweep(keys, data=table())
    assert [run.status for run in runs] == ["finished"] * 2
    assert len({next(run.path.glob("*.parquet")).stat().st_ino for run in runs}) == 1
    assert runs.best.evaluate() == pytest.approx(runs.best.metrics)


def test_what_a_run_shows_in_a_notebook_keeps_text_as_text(fit):
    run = fit(seeded(), {"run_dir": "<script>$x$"})
    html = run._repr_html_()
    assert "<script>" not in html
    assert "&lt;script&gt;$x$" in html
    assert f"{run.metrics['val/loss']:.6g}" in html
    assert "data:image/png" in html


_INTERRUPTING = """
import os, signal
class Interrupt(anyrank.Callback):
    def after_step(self, run):
        if run.step == 2:
            os.kill(os.getpid(), signal.SIGINT)  # What the kernel's stop button sends.
def again(**more):
    return anyrank.train(recipe | {"run_dir": "again"} | more, model=Net(), data=digits, task=loss)
try:
    again(callbacks={"stop": Interrupt})
except KeyboardInterrupt:
    assert anyrank.load_run("again").record["checkpoint_step"] in (2, 3)
assert again().record["attempts"][1]["start_step"] in (2, 3)
Net.forward = lambda self, images: self.layers(images) * 2
try:
    again()
except anyrank.RunError as error:
    print(error)
"""


def test_the_example_notebook_runs_in_a_kernel_which_saves_when_it_is_interrupted(
    tmp_path, monkeypatch
):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(_INTERRUPTING))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    place = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=300, resources=place).execute()

    def outputs(call):
        return next(cell.outputs for cell in notebook.cells if call in cell.source)

    for call, count in (("run = anyrank.train(", 1), ("runs = anyrank.sweep(", 2)):
        bars = [each for each in outputs(call) if each.output_type == "display_data"]
        assert len(bars) == count
        assert all(
            "100%" in bar.data["text/plain"] and "val/acc" in bar.data["text/plain"] for bar in bars
        )
        assert "epoch 1 " not in "".join(each.get("text", "") for each in outputs(call))
        assert "<img" in outputs(call)[-1].data["text/html"]
    assert "code has changed" in notebook.cells[-1].outputs[-1].text


@pytest.mark.cold
def test_importing_anyrank_and_opening_a_run_need_neither_torch_nor_pandas(spawn, reference):
    program = f"""import sys, anyrank
assert "hydra" not in sys.modules
assert anyrank.load_run({str(reference())!r}).status == "finished"
assert not {{"torch", "pandas", "IPython"}} & set(sys.modules)"""
    spawn(sys.executable, "-c", program).finish()
