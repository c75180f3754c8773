"""What a careful user would write for each job of jobs.py. Each imports only what it needs.

python -m benchmarks.plain_jobs COMMAND images|table|text RUN DATA [--epochs N] [--head]
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RESNET, ENCODER = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
SIDE, WORKERS = 128, 2
NUMBERS, CATEGORIES = [f"x{n}" for n in range(8)], ["region", "kind"]


class Images:
    def __init__(self, options: argparse.Namespace, state: dict[str, Any]) -> None:
        import timm
        from torchvision import transforms as T

        self.data, self.head = options.data, options.head
        self.rate = 2e-3 if self.head else 1e-3
        classes = state.get("classes") or sorted(p.name for p in (self.data / "train").iterdir())
        self.state = {"classes": classes}
        self.model: Any = timm.create_model(RESNET, not state, num_classes=len(classes))
        self.model.requires_grad_(not self.head).fc.requires_grad_(True)
        cfg = self.model.pretrained_cfg
        last = [T.ToTensor(), T.Normalize(cfg["mean"], cfg["std"])]
        self.fixed = T.Compose([T.Resize(int(SIDE / cfg["crop_pct"])), T.CenterCrop(SIDE), *last])
        self.random = T.Compose(
            [T.RandomResizedCrop(SIDE, (0.35, 1)), T.RandomHorizontalFlip(), *last]
        )

    def batches(self, split: str) -> Any:
        from torch.utils.data import DataLoader
        from torchvision.datasets import ImageFolder

        transform = self.random if split == "train" and not self.head else self.fixed
        images = ImageFolder(self.data / split, transform)
        return DataLoader(
            images, 32, split == "train", num_workers=WORKERS, persistent_workers=True
        )

    def inputs(self) -> Iterator[Any]:
        from torch.utils.data import DataLoader
        from torchvision.datasets import ImageFolder

        loader = DataLoader(ImageFolder(self.data, self.fixed), 32, num_workers=WORKERS)
        return (images for images, _ in loader)

    def logits(self, inputs: Any) -> Any:
        return self.model(inputs)


class Table:
    rate = 1e-3

    def __init__(self, options: argparse.Namespace, state: dict[str, Any]) -> None:
        import pandas as pd
        from torch import nn

        self.frame = frame = pd.read_csv(options.data)
        self.state = state or {
            "classes": sorted(frame["y"].unique()),
            "mean": frame[NUMBERS].mean().tolist(),
            "std": frame[NUMBERS].std().tolist(),
            "categories": [sorted(frame[name].unique()) for name in CATEGORIES],
        }
        width = len(NUMBERS) + sum(map(len, self.state["categories"]))
        layers = nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        self.model = nn.Sequential(*layers, nn.Linear(128, len(self.state["classes"])))

    def _encoded(self, frame: Any) -> Any:
        import numpy as np
        import pandas as pd
        import torch

        parts = [(frame[NUMBERS].to_numpy() - self.state["mean"]) / self.state["std"]]
        for name, known in zip(CATEGORIES, self.state["categories"], strict=True):
            parts.append(np.eye(len(known))[pd.Categorical(frame[name], known).codes])
        return torch.from_numpy(np.concatenate(parts, 1, dtype=np.float32))

    def batches(self, split: str) -> Any:
        import torch

        frame = _part(self.frame, split)
        labels = torch.tensor(frame["y"].map(self.state["classes"].index).to_numpy())
        return list(zip(self._encoded(frame).split(256), labels.split(256), strict=True))

    def inputs(self) -> Any:
        return self._encoded(self.frame).split(8192)

    def logits(self, inputs: Any) -> Any:
        return self.model(inputs)


class Text:
    rate = 5e-5

    def __init__(self, options: argparse.Namespace, state: dict[str, Any]) -> None:
        import pandas as pd
        import transformers

        self.frame = pd.read_csv(options.data)
        self.state = state or {"classes": sorted(self.frame["y"].unique())}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
        kind = transformers.AutoModelForSequenceClassification
        self.model = kind.from_pretrained(ENCODER, num_labels=len(self.state["classes"]))

    def _encoded(self, frame: Any, size: int) -> list[Any]:
        texts = frame["text"].tolist()
        parts = (texts[start : start + size] for start in range(0, len(texts), size))
        return [self.tokenizer(part, padding=True, return_tensors="pt") for part in parts]

    def batches(self, split: str) -> Any:
        import torch

        frame = _part(self.frame, split)
        labels = torch.tensor(frame["y"].map(self.state["classes"].index).to_numpy())
        return list(zip(self._encoded(frame, 8), labels.split(8), strict=True))

    def inputs(self) -> Any:
        return self._encoded(self.frame, 32)

    def logits(self, inputs: Any) -> Any:
        return self.model(**inputs).logits


def _part(frame: Any, split: str) -> Any:
    shuffled, cut = frame.sample(frac=1, random_state=0), len(frame) // 10
    return shuffled[cut:] if split == "train" else shuffled[:cut]


def accuracy(job: Any, batches: Any) -> float:
    import torch

    job.model.eval()
    with torch.no_grad():
        right = [job.logits(inputs).argmax(1) == labels for inputs, labels in batches]
    return torch.cat(right).float().mean().item()


def train(job: Any, options: argparse.Namespace, saved: dict[str, Any]) -> float:
    import torch
    from torch.nn import functional as F

    whole, batches, held_out = job.model, job.batches("train"), job.batches("val")
    if options.command == "by_hand":  # The body runs once, and the head trains on its outputs.
        head, whole.fc = whole.eval().fc, torch.nn.Identity()
        batches, held_out = ([(whole(x), y) for x, y in part] for part in (batches, held_out))
        job.model = whole.fc = head
    optimizer = torch.optim.AdamW([p for p in whole.parameters() if p.requires_grad], job.rate)
    if saved:
        optimizer.load_state_dict(saved["optimizer"])
    options.run.mkdir(exist_ok=True)
    step, total = saved.get("epoch", 0) * len(batches), options.epochs * len(batches)
    for epoch in range(saved.get("epoch", 0), options.epochs):
        job.model.train(not options.head)
        for inputs, labels in batches:
            optimizer.param_groups[0]["lr"] = job.rate * (1 - step / total)
            loss = F.cross_entropy(job.logits(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
        score = accuracy(job, held_out)
        with (options.run / "metrics.jsonl").open("a") as file:
            print(json.dumps({"epoch": epoch, "loss": loss.item(), "acc": score}), file=file)
    states = {"model": whole.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({**states, "epoch": options.epochs, "state": job.state}, options.run / "last.pt")
    return score


def predict(job: Any, output: Path) -> None:
    import pandas as pd
    import torch

    with torch.no_grad():
        probabilities = torch.cat([job.logits(inputs).softmax(1) for inputs in job.inputs()])
    classes, (highest, numbers) = job.state["classes"], probabilities.max(1)
    frame = pd.DataFrame(probabilities.numpy(), columns=[f"probability_{c}" for c in classes])
    frame.insert(0, "probability", highest.numpy())
    frame.insert(0, "label", pd.Categorical.from_codes(numbers.numpy(), classes))
    frame.to_csv(output, index_label="input")


def export(job: Any, folder: Path) -> None:
    """And checks the file against the model, as anyrank does."""
    import torch

    inputs = next(iter(job.batches("val")))[0]
    if isinstance(job, Text):
        job.model.save_pretrained(folder)
        job.tokenizer.save_pretrained(folder)
        found = type(job.model).from_pretrained(folder)(**inputs).logits
    else:
        import onnxruntime  # type: ignore[import-untyped]

        inputs, path = inputs[:2], f"{folder}.onnx"
        torch.onnx.export(
            job.model, (inputs,), path, dynamic_shapes=[{0: "batch"}], input_names=["x"]
        )
        found = torch.tensor(onnxruntime.InferenceSession(path).run(None, {"x": inputs.numpy()})[0])
    torch.testing.assert_close(found, job.logits(inputs), atol=1e-3, rtol=1e-3)


def report(run: Path) -> None:
    import pandas as pd

    lines = pd.read_json(run / "metrics.jsonl", lines=True)
    lines.plot(x="epoch", subplots=True)[0].figure.savefig(run / "report.png")
    lines.tail(1).to_csv(run / "report.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = "train", "by_hand", "resume", "evaluate", "predict", "export", "report"
    parser.add_argument("command", choices=commands)
    parser.add_argument("source", choices=("images", "table", "text"))
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--head", action="store_true")
    options = parser.parse_args()
    if options.command == "report":
        return report(options.run)
    import torch

    torch.manual_seed(0)
    saved = {} if options.command in commands[:2] else torch.load(options.run / "last.pt")
    kind: Any = {"images": Images, "table": Table, "text": Text}[options.source]
    job = kind(options, saved.get("state", {}))
    if saved:
        job.model.load_state_dict(saved["model"])
        job.model.eval()
    if options.command == "predict":
        return predict(job, options.run / "predictions.csv")
    if options.command == "export":
        return export(job, options.run / "export")
    is_scoring = options.command == "evaluate"
    score = accuracy(job, job.batches("val")) if is_scoring else train(job, options, saved)
    return print(json.dumps({"accuracy": score}))


if __name__ == "__main__":
    main()
