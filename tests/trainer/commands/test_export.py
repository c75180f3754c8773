"""An export is the run's model when it is loaded by the printed code, or it is not written."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer import cli
from tests import chats
from tests.support import ROOT, extended, run_command, snapshot, write_image_folder

TOKENS = torch.tensor([[chats.BOS, *chats.ids("fedcab"), chats.EOS]])
SHORT = ["trainer.max_steps=2", "trainer.plot=false"]
LORA = ["+model.lora.r=2", "optimizer.lr=0.1"]


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Gives the model that the printed code loads, in another working directory."""
    monkeypatch.chdir(tmp_path)

    def run(run, kind, *more, output="out", **variables):
        capsys.readouterr()
        cli._dispatch(["export", str(run.path), "--format", kind, "--output", output, *more])
        said, _, code = capsys.readouterr().out.partition("\n\n")
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path.parent)
            exec(code, variables)
        return variables["model"], said + code

    return run


@pytest.fixture
def fine_tune(train, tmp_path):
    def run(kind, *more, classes=None):
        base = tmp_path / "base"
        if not base.exists():
            chats.save_base(base, kind)
        rows = chats.chat_rows(16)
        if classes:
            rows = [{"text": chats.word(n), "y": classes[n % len(classes)]} for n in range(16)]
            more = ["data.target=y", *more]
        path = chats.write_rows(tmp_path / "rows.jsonl", rows)
        return train(*chats.on_text(base, path, *SHORT, *more))

    return run


def assert_same_logits(model, run, weights="final", atol=1e-5):
    expected = anyrank.load_model(run, weights)(input_ids=TOKENS).logits.float()
    torch.testing.assert_close(model(input_ids=TOKENS).logits.float(), expected, atol=atol, rtol=0)


def test_an_adapter_holds_its_new_pooler_and_its_three_classes(fine_tune, export):
    chats.save_base(Path("base"), "bert")
    config = transformers.AutoConfig.from_pretrained("base")
    transformers.BertForMaskedLM(config).save_pretrained("base")  # It has no pooler.
    run = fine_tune("bert", *LORA, "trainer.ema=0.5", classes=["x", "y", "it's"])
    model, said = export(run, "huggingface", "--weights", "ema")
    assert "it has the run's outputs" in said
    assert model.config.id2label == {0: "it's", 1: "x", 2: "y"}
    assert_same_logits(model, run, "ema")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    assert_same_logits(peft.PeftModel.from_pretrained(base, "out"), run, "ema")
    assert Path("out/adapter_model.safetensors").stat().st_size < 4000


def test_a_pipeline_gives_the_probabilities_of_the_task_that_was_trained(fine_tune, export):
    chats.save_base(Path("base"), "bert")
    labels = {"id2label": dict(enumerate("xyz")), "problem_type": "multi_label_classification"}
    config = transformers.AutoConfig.from_pretrained("base", **labels)
    transformers.BertForSequenceClassification(config).save_pretrained("base")
    run = fine_tune("bert", classes="xyz")
    export(run, "huggingface")
    pipeline = transformers.pipeline("text-classification", "out", device="cpu", top_k=None)
    assert sum(label["score"] for label in pipeline(["abc"])[0]) == pytest.approx(1)
    with pytest.raises(UserError, match=r"(?s)are text.*--format huggingface"):
        export(run, "pt2", output="model.pt2")


def test_a_classifiers_tokenizer_cuts_a_text_as_the_run_does(fine_tune, export):
    run, text = fine_tune("bert", "data.max_length=6", classes="xyz"), "abcdefabcdef"
    model, said = export(run, "huggingface")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    tokens = tokenizer(text, truncation=True, return_tensors="pt")
    assert len(tokenizer.encode(text)) > tokens.input_ids.numel() == 6 and "max_length=6" in said
    expected = run.predict([text])[0]["probability"]
    assert model(**tokens).logits.softmax(1).max().item() == pytest.approx(expected, abs=1e-6)


def test_a_language_models_tokenizer_keeps_its_limit(fine_tune, export):
    export(fine_tune("llama", "data.max_length=24"), "huggingface")
    base, exported = map(transformers.AutoTokenizer.from_pretrained, ("base", "out"))
    assert exported.model_max_length == base.model_max_length > 24


def test_an_adapter_holds_the_weights_of_init_from_and_replaces_a_whole_model(fine_tune, export):
    whole = fine_tune("llama")
    assert_same_logits(export(whole, "huggingface")[0], whole)
    with pytest.raises(UserError, match="has no adapter"):
        export(whole, "huggingface", "--merge")
    start = peft.get_peft_model(anyrank.load_model(whole), peft.LoraConfig(r=2))
    torch.save(start.state_dict(), "start.pt")
    run = fine_tune("llama", *LORA, "init_from=start.pt")
    Path("out/notes.txt").write_text("mine")
    model, _ = export(run, "huggingface")
    assert_same_logits(model, run)
    assert chats.END in model.generation_config.eos_token_id
    assert not {"config.json", "model.safetensors"} & {p.name for p in Path("out").iterdir()}

    shutil.copy("out/adapter_config.json", "kept.json")
    export(whole, "huggingface")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("out"), whole)
    assert not Path("out/README.md").exists() and Path("out/notes.txt").read_text() == "mine"
    Path("out/adapter_config.json").write_text(Path("kept.json").read_text() + "\n")
    before = snapshot("out")
    with pytest.raises(UserError, match=r"adapter_config\.json exists"):
        export(whole, "huggingface")
    assert snapshot("out") == before


@pytest.mark.extended
def test_an_adapter_holds_resized_embeddings(train, export, tmp_path):
    base = chats.save_base(tmp_path / "base", "llama")
    rows = chats.write_rows(tmp_path / "rows.jsonl", chats.chat_rows(16))
    _, _, *usual = chats.on_text(base, rows, *SHORT, f"data.tokenizer={base}")
    run = train(
        "model=custom", "model._target_=exported.with_more_tokens", "+model.path=base", *usual
    )
    assert_same_logits(export(run, "huggingface")[0], run)


@pytest.mark.extended
def test_an_adapter_on_a_base_that_was_never_published(fine_tune, export):
    run = fine_tune("llama", *LORA, "model.pretrained=false")
    assert_same_logits(export(run, "huggingface")[0], run)


def test_merging_keeps_tied_layers_apart(fine_tune, export):
    run = fine_tune("llama", *LORA, "+model.lora.target_modules=[q_proj,lm_head]")
    model, _ = export(run, "huggingface", "--merge")
    assert type(model) is transformers.LlamaForCausalLM
    assert_same_logits(model, run)


@pytest.mark.extended
def test_merging_into_bf16_keeps_a_small_change(fine_tune, export):
    run = fine_tune("llama", *LORA, "model.dtype=bfloat16", "optimizer.lr=1e-3")
    assert_same_logits(export(run, "huggingface")[0], run)
    layer = anyrank.load_model(run).base_model.model.model.layers[0].self_attn.v_proj
    change = layer.lora_B.default.weight @ layer.lora_A.default.weight * layer.scaling["default"]
    merged = export(run, "huggingface", "--merge")[0].model.layers[0].self_attn.v_proj.weight
    assert 0 < change.abs().max() < 1e-3
    torch.testing.assert_close(merged - layer.base_layer.weight, change, atol=1e-7, rtol=0)


def custom(train, target, *more):
    data = ["data.train_size=32", "data.test_size=8", "trainer.batch_size=8", *SHORT]
    return train("model=custom", f"model._target_=exported.{target}", *data, *more)


def images(count=5):
    return torch.randn(count, 1, 28, 28)


def test_an_adapter_on_a_plain_network_holds_its_moved_buffers(train, export):
    import exported

    run, inputs = custom(train, "adapted_network"), images()
    model, _ = export(run, "huggingface", base=exported.adapted_network(784, 10).unload())
    torch.testing.assert_close(model(inputs), anyrank.load_model(run)(inputs))


@pytest.mark.parametrize(
    ("quirk", "kind"),
    [
        ("annealed", "state_dict"),
        extended("traced", "pt2"),
        ("large_batches", "pt2"),
        pytest.param("large_batches", "onnx", marks=pytest.mark.extended),
    ],
)
def test_an_export_that_differs_leaves_the_earlier_one(train, export, quirk, kind):
    run = custom(train, "Quirky", f"+model.quirk={quirk}")
    Path("exports").mkdir()
    Path("exports/model").write_text("earlier")
    before = snapshot("exports")
    with pytest.raises(UserError, match="the export is not the run's model"):
        export(run, kind, output="exports/model")
    assert snapshot("exports") == before


@pytest.mark.parametrize("quirk", ["drawn", "filled", extended("sampling")])
def test_a_state_dict_comes_with_what_its_loading_needs(train, export, quirk):
    import exported

    run, inputs = custom(train, "Quirky", f"+model.quirk={quirk}", "seed=7"), images()
    torch.manual_seed(7)
    model, said = export(run, "state_dict", model=exported.Quirky(784, 10, quirk))
    assert "torch.manual_seed(7)" in said
    outputs = []
    for each in (model, anyrank.load_model(run)):
        torch.manual_seed(0)
        outputs.append(each(inputs))
    torch.testing.assert_close(*outputs)


@pytest.mark.extended
def test_a_model_that_samples_exports_to_onnx(train, export):
    run, inputs = custom(train, "Quirky", "+model.quirk=sampling"), images(500)
    (outputs,) = export(run, "onnx")[0].run(None, {"input": inputs.numpy()})
    noise = torch.from_numpy(outputs) - anyrank.load_model(run).layer(inputs.flatten(1))
    assert noise.std().item() == pytest.approx(1, abs=0.1)


def outputs_of(model, inputs):
    if isinstance(model, torch.nn.Module):
        return model(inputs).detach()
    return torch.from_numpy(model.run(None, {"input": inputs.numpy()})[0])


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("pt2", ["model.head_only=true"]),
        extended("pt2", ["task=binary"]),
        extended("onnx", ["model.head_only=true"]),
        extended("onnx", []),
    ],
)
def test_an_image_model_is_used_with_the_code_in_the_docs(train, export, kind, more):
    import timm

    cfg = {"mean": (0.1, 0.2, 0.6), "input_size": (3, 16, 16), "crop_pct": 0.8}
    Path("base").mkdir()
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=cfg)
    timm.models._hub.save_for_hf(model, "base", safe_serialization=True)
    shutil.rmtree(write_image_folder(Path("photos"), [("train", 4)]) / "train/éléphant")
    for path in (paths := sorted(Path("photos").glob("*/*/*"))):
        Image.open(path).resize((130, 90)).save(path, "JPEG")
    given = ["model=timm", f"model.path={Path('base').absolute()}", "data=image_folder"]
    run = train(*given, "data.root=photos", "trainer.device=cpu", *SHORT, *more)
    model, _ = export(run, kind, output="model.pt2")
    page = (ROOT / "docs/reference/commands.md").read_text().partition("### An image model")[2]
    exec(page.partition("```python")[2].partition("```")[0], docs := {})
    logits = outputs_of(model, torch.stack(list(map(docs["prepare"], paths))))
    chances = logits.sigmoid() if "task=binary" in more else logits.softmax(1)
    rows = run.predict(paths)
    names = [f"probability_{output['class']}" for output in docs["recipe"]["outputs"]]
    expected = torch.tensor([[row[name] for name in names] for row in rows])
    torch.testing.assert_close(chances, expected, atol=2e-3, rtol=0)
    assert (docs["recipe"]["classes"], docs["recipe"]["resize"]) == (["cat", "dog"], [20, 20])


@pytest.mark.parametrize("is_folder", [False, True])
def test_the_code_for_a_state_dict_builds_a_model_of_timm(train, export, is_folder):
    import timm

    given = ["model.path=test_vit", "model.pretrained=false", "+model.global_pool=avg"]
    if is_folder:
        arguments = {"depth": 1}
        base = timm.create_model("test_vit", **arguments)
        timm.models.save_for_hf(base, "base", model_args=arguments, safe_serialization=True)
        given = [f"model.path={Path('base').absolute()}", "model.head_only=true"]
    data = ["data=image_folder", f"data.root={write_image_folder(Path('photos'), [('train', 4)])}"]
    data += ["data.image_size=32", "data.channels=1"]
    run = train("model=timm", *given, *data, "trainer.device=cpu", *SHORT)
    shutil.rmtree("base", ignore_errors=True)
    model, inputs = export(run, "state_dict")[0], torch.randn(2, 1, 32, 32)
    torch.testing.assert_close(model(inputs), anyrank.load_model(run)(inputs))


@pytest.mark.parametrize("kind", ["pt2", extended("onnx")])
def test_the_default_model_for_tables_exports_as_it_predicts(train, export, kind):
    path = ROOT / "tests/fixtures/table-v3/trial.csv"
    given = ["data=table", f"data.path={path}", "data.target=age", "data.drop=[id,seen,outcome]"]
    run = train(*given, "model=tabular", "trainer.device=cpu", *SHORT)
    model, _ = export(run, kind)
    recipe = json.loads(Path("out.columns.json").read_text())
    (dose, _, town), (age,) = recipe["inputs"], recipe["outputs"]
    lima = town["categories"].index("Lima") + 1
    inputs = torch.tensor([[(4 - dose["mean"]) / dose["std"], 0, lima], [0, 1, 0]])
    ages = outputs_of(model, inputs).flatten() * age["std"] + age["mean"]
    rows = run.predict([{"dose": 4, "town": "Lima"}, {"dose": None, "town": "Kiev"}])
    assert ages.tolist() == pytest.approx([row["age"] for row in rows], 1e-5)


@pytest.mark.parametrize("version", [extended(1), extended(2), 3])
def test_a_run_of_an_earlier_format_exports(tmp_path, version):
    run = shutil.copytree(ROOT / f"tests/fixtures/run-v{version}", tmp_path / "run")
    run_command("export", run, "--format=state_dict", "--output", tmp_path / "model.pt", "--trust")
    exported = torch.load(tmp_path / "model.pt", weights_only=True)
    stored = load_file(run / "model.safetensors")
    torch.testing.assert_close({name: exported[name] for name in stored}, stored)


def test_a_model_whose_calls_change_its_state_exports(train, export):
    import exported

    run = custom(train, "Quirky", "+model.quirk=stateful")
    model, _ = export(run, "state_dict", model=exported.Quirky(784, 10, "stateful"))
    torch.testing.assert_close(model(inputs := images()), anyrank.load_model(run)(inputs))
