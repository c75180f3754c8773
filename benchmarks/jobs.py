"""Whole commands beside plain scripts, in fp32. Each job starts with anyrank's cache empty.

It needs the Hugging Face hub once, and CIFAR-10 unless it is given photos.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

from anyrank.general_util.distributed.processes import environment
from anyrank.trainer.runs.stored_run import open_run

from .measure import ROOT, Figures
from .plain_jobs import CATEGORIES, ENCODER, NUMBERS, RESNET, SIDE

Rows = Iterator[tuple[str, float, Figures, Figures]]
"""Each comparison's title and target, then the figures of the reference and of anyrank."""
LARGE_BODY = "resnet50.a1_in1k"
TIMM = ["model=timm", f"model.path={RESNET}", "data=image_folder", f"data.image_size={SIDE}"]
TABLE = ["model=mlp", "data=table", "data.target=y"]
TEXT = [f"model.path={ENCODER}", "data=text", "data.text=text", "data.target=y"]


class Inputs:
    """The jobs' files, each made when it is first needed."""

    def __init__(self, folder: Path, photos: Path | None) -> None:
        self._folder, self._photos = folder, photos
        if not photos:
            from .own_code import published

            self._cifar10 = published("cifar10", "train")
        self.photos, self.table = cache(self._write_photos), cache(self._write_table)

    def _originals(self, count: int) -> list[tuple[str, Image.Image]]:
        if self._photos:
            paths = sorted(
                p for p in self._photos.rglob("*.*") if p.suffix.lower() in (".jpg", ".jpeg")
            )
            chosen = np.random.default_rng(0).permutation(len(paths))[:count]
            return [(paths[n].parent.name, Image.open(paths[n]).convert("RGB")) for n in chosen]
        images, labels = self._cifar10
        return [
            (str(labels[n]), Image.fromarray(images[n])) for n in np.flatnonzero(labels < 4)[:count]
        ]

    def _write_photos(self, count: int, width: int, height: int) -> Path:
        """A fifth is val. Grain gives an enlarged picture the file size of a real photo."""
        root = self._folder / f"photos-{width}"
        grain = np.random.default_rng(0).integers(0, 256, (height, width, 1), np.uint8).repeat(3, 2)
        originals = sorted(self._originals(count), key=lambda pair: pair[0])
        for number, (label, image) in enumerate(originals):
            path = root / ("train" if number % 5 else "val") / label / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.blend(image.resize((width, height)), Image.fromarray(grain), 0.05).save(
                path, quality=90
            )
        return root

    def _write_table(self, count: int) -> Path:
        import pandas as pd

        draws = np.random.default_rng(count)
        frame = pd.DataFrame(draws.normal(size=(count, len(NUMBERS))).round(4), columns=NUMBERS)
        for name in CATEGORIES:
            frame[name] = draws.choice([f"{name} {letter}" for letter in "abcdef"], count)
        score = frame["x0"] * frame["x1"] + frame["x2"] + (frame["kind"] == "kind a")
        frame["y"] = np.where(score + draws.normal(0, 0.5, count) > 0, "high", "low")
        frame.to_csv(path := self._folder / f"table-{count}.csv", index=False)
        return path

    def text(self, count: int = 200) -> Path:
        draws = np.random.default_rng(0)
        words = ["the", "a", "film", "meal", "hotel", "was", "and", "we", "found", "it", "really"]
        moods = {"good": ["great", "lovely", "superb"], "bad": ["awful", "dull", "poor"]}
        rows = [
            f"{' '.join(draws.choice(words + moods[mood], draws.integers(5, 60)))},{mood}\n"
            for mood in draws.choice(list(moods), count)
        ]
        (path := self._folder / "text.csv").write_text("".join(["text,y\n", *rows]))
        return path


def timed(work: Path, *arguments: Any) -> Figures:
    """python -m, in a folder that is no project. The command may print figures as JSON."""
    words = [sys.executable, "-m", *map(str, arguments)]
    cpu, began = sum(os.times()[2:4]), time.perf_counter()
    done = subprocess.run(words, cwd=work, capture_output=True, text=True, timeout=1800)
    figures = {"seconds": time.perf_counter() - began, "cpu_seconds": sum(os.times()[2:4]) - cpu}
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return figures | json.loads((re.findall(r'^{"accuracy".*', done.stdout, re.M) or ["{}"])[-1])


def plain(command: str, source: str, work: Path, data: Path, *more: Any) -> Figures:
    return timed(work, "benchmarks.plain_jobs", command, source, work / "plain", data, *more)


def ours(command: str, work: Path, *more: Any) -> Figures:
    run = work / "run"
    start = [f"run_dir={run}", "trainer.precision=fp32"] if command == "train" else [run]
    figures = timed(work, "anyrank", command, *start, *more)
    is_scored = command in ("train", "resume", "evaluate") and "-m" not in more
    return figures | ({"accuracy": open_run(run).metrics["val/acc"]} if is_scored else {})


def head(inputs: Inputs, work: Path) -> Rows:
    photos = inputs.photos(480, 500, 375)
    mine = ours(
        "train", work, *TIMM, f"data.root={photos}", "model.head_only=true", "trainer.max_epochs=8"
    )
    for title, target, command in (
        ("a plain script", 4, "train"),
        ("features by hand", 1, "by_hand"),
    ):
        script = plain(command, "images", work, photos, "--epochs=8", "--head")
        yield f"A head on 480 photos, against {title}", target, script, mine


def _fine_tuned(photos: Path, work: Path) -> tuple[Figures, Figures]:
    script = plain("train", "images", work, photos, "--epochs=8")
    return script, ours("train", work, *TIMM, f"data.root={photos}", "trainer.max_epochs=8")


def fine_tune(inputs: Inputs, work: Path) -> Rows:
    yield "Fine-tuning on 480 photos", 1.5, *_fine_tuned(inputs.photos(480, 500, 375), work)


def _predicted(source: str, data: Path, work: Path) -> tuple[Figures, Figures]:
    output = f"--output={work / 'predictions.csv'}"
    return plain("predict", source, work, data), ours("predict", work, data, output)


def large_photos(inputs: Inputs, work: Path) -> Rows:
    photos = inputs.photos(160, 3000, 2000)
    yield "Fine-tuning on 160 photos of 3000×2000", 2.5, *_fine_tuned(photos, work)
    with _cold_cache(work / "empty"):
        yield "`predict` on those", 1.6, *_predicted("images", photos, work)


def large_table(inputs: Inputs, work: Path) -> Rows:
    plain("train", "table", work, small := inputs.table(20_000))
    ours("train", work, *TABLE, f"data.path={small}", "trainer.max_epochs=1")
    yield "`predict` on a million rows", 1.3, *_predicted("table", inputs.table(10**6), work)


def heads(inputs: Inputs, work: Path) -> Rows:
    """The body's pass takes about a minute of two cores."""
    job = [*TIMM, f"model.path={LARGE_BODY}", "data.image_size=384", "model.head_only=true"]
    job.append(f"data.root={inputs.photos(480, 500, 375)}")
    one = ours("train", work, *job)
    shutil.rmtree(work / "run")
    with _cold_cache(work / "empty"):
        ten = ours("train", work, "-m", *job, "optimizer.lr=1e-3,2e-3,4e-3,8e-3,2e-2", "seed=0,1")
    yield "A sweep of 10 heads, against one", 0.5, one, ten


def commands(source: str, inputs: Inputs, work: Path) -> Rows:
    """A run's life. Its later commands find the cache that training has left."""
    if source == "images":
        data, epochs = inputs.photos(120, 640, 480), 1
        job = [*TIMM, f"data.root={data}"]
    else:
        data, epochs = (inputs.table(20_000), 10) if source == "table" else (inputs.text(), 1)
        job = [*(TABLE if source == "table" else TEXT), f"data.path={data}"]
    kind, name = ("huggingface", "export") if source == "text" else ("onnx", "export.onnx")
    arguments: dict[str, list[Any]] = {
        "train": [*job, f"trainer.max_epochs={epochs}"],
        "resume": [f"trainer.max_epochs={2 * epochs}"],
        "evaluate": [],
        "predict": [data, f"--output={work / 'predictions.csv'}"],
        "export": [f"--format={kind}", f"--output={work / name}"],
        "report": [f"--output={work}"],
    }
    for command, more in arguments.items():
        length = f"--epochs={epochs * (2 if command == 'resume' else 1)}"
        script = plain(command, source, work, data, length)
        yield f"`{command}`: {source}", 1, script, ours(command, work, *more)


JOBS: dict[str, Callable[[Inputs, Path], Rows]] = {
    **{job.__name__: job for job in (head, fine_tune, large_photos, large_table, heads)},
    **{source: partial(commands, source) for source in ("images", "table", "text")},
}


def _cold_cache(folder: Path) -> Any:
    """Pretrained weights stay where they are."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    kept = {"HF_HOME": usual / "huggingface"}
    variables = {name: os.environ.get(name) or path for name, path in kept.items()}
    variables |= {"XDG_CACHE_HOME": folder, "ANYRANK_DATA": folder, "PYTHONPATH": ROOT}
    return environment({name: str(value) for name, value in variables.items()})


def measure(names: list[str], rounds: int, photos: Path | None = None) -> dict[str, Any]:
    """By title: the target, and each round's figures of the reference and of anyrank."""
    from huggingface_hub import snapshot_download

    for name in (
        f"timm/{RESNET}",
        *[f"timm/{LARGE_BODY}"] * ("heads" in names),
        *[ENCODER] * ("text" in names),
    ):
        snapshot_download(
            name, allow_patterns=["config.json", "model.safetensors", "tokenizer*", "vocab.txt"]
        )
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), photos)
        for _, name in itertools.product(range(rounds), names):
            with tempfile.TemporaryDirectory() as work, _cold_cache(Path(work, "cache")):
                for title, target, *pair in JOBS[name](inputs, Path(work)):
                    results.setdefault(title, {"target": target, "rounds": []})["rounds"].append(
                        pair
                    )
                    print(title, json.dumps(pair), file=sys.stderr, flush=True)
    return results


def summarise(results: dict[str, Any]) -> str:
    """The medians, as a Markdown table."""
    lines = [
        "| Job | Reference, s | anyrank, s | Speed | Target | Met | CPU, s | Accuracy |",
        "| --- " * 8 + "|",
    ]
    for title, result in results.items():
        theirs, mine = (
            {key: median(figures[key] for figures in side) for key in side[0]}
            for side in zip(*result["rounds"], strict=True)
        )
        speed, target = theirs["seconds"] / mine["seconds"], result["target"]
        cells = [
            title,
            f"{theirs['seconds']:.1f}",
            f"{mine['seconds']:.1f}",
            f"{speed:.2f}×",
            f"{target}×",
        ]
        cells += [
            "yes" if speed >= target else "no",
            f"{theirs['cpu_seconds']:.1f}, {mine['cpu_seconds']:.1f}",
        ]
        cells.append(
            ", ".join(f"{side['accuracy']:.1%}" for side in (theirs, mine) if "accuracy" in side)
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--photos", type=Path, help="480 or more JPEG files, in class folders")
    options = parser.parse_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)}")
    print(summarise(measure(options.jobs or list(JOBS), options.rounds, options.photos)))


if __name__ == "__main__":
    main()
