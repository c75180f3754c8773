"""`anyrank report`: a comparison as a table in the terminal, as a CSV file and as a page."""

import base64
import hashlib
import io
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from ...general_util import UserError, printable
from ...general_util.logger import MISSING
from ..runs.metrics import pictures_in
from ..runs.outputs import check_folder, writing
from ..runs.pinning import some_of
from .comparison import Comparison, Group, number_style
from .history import RUN_BUDGET_BYTES, history_bytes, read_curves, thinned
from .runs import RunSummary, find_runs, no_runs_in, read_runs
from .tables import latex_lines, markdown_lines, table_columns, terminal_lines, write_csv

_TABLES = {"markdown": markdown_lines, "latex": latex_lines}
# Parsing histories is most of a large report's time, and their points most of its size.
_HISTORY_BUDGET_BYTES = 48 * 2**20
_POINTS_PER_METRIC = 30_000
_PICTURE_BUDGET_BYTES, _PICTURE_BUDGET_PIXELS = 8 * 2**20, 2**28
_MAX_PICTURES_PER_RUN, _MAX_SIDE = 8, 512


def report(
    folders: Sequence[Path],
    output: Path | None,
    at: str = "last",
    over: Sequence[str] = (),
    kind: str = "text",
    baseline: str | None = None,
) -> str:
    """`anyrank report`, with its options. Returns the text to print."""
    if not (found := find_runs(folders, "report")):
        raise no_runs_in(folders)
    comparison = Comparison(read_runs(found, at), at, over)
    reference = None if baseline is None else comparison.baseline(baseline)
    if kind in _TABLES:
        if output:
            raise UserError(f"--format {kind} writes no files.\nLeave --output out, and use >.")
        print(*map(printable, _notes(comparison)), sep="\n", file=sys.stderr)
        return "\n".join(_TABLES[kind](table_columns(comparison, reference)))
    if output is None:
        is_sweep = len(folders) == 1 and folders[0].is_dir() and folders[0] not in found
        output = folders[0] if is_sweep else Path.cwd()
    page, sheet = output / "report.html", output / "report.csv"
    check_folder(output, page.name, sheet.name)
    title = some_of([os.path.basename(os.path.abspath(folder)) for folder in folders], 3)
    with writing(page) as scratch:
        scratch.write_text(_page(comparison, title), encoding="utf-8", errors="backslashreplace")
    write_csv(_csv_rows(comparison), sheet)
    written = [printable(f"Wrote {path}") for path in (page, sheet)]
    return "\n".join([_text(comparison, reference), "", *written])


def sweep_table(run_folders: Sequence[Path], swept: Sequence[str] = ()) -> str:
    """The terminal table for exactly these folders. Writes nothing."""
    comparison = Comparison.of_sweep(read_runs(run_folders, "last"), swept)
    return _text(comparison) if run_folders else "No runs."


def _text(comparison: Comparison, baseline: Group | None = None) -> str:
    table = terminal_lines(table_columns(comparison, baseline)) if comparison.groups else []
    return "\n".join(map(printable, [comparison.headline, "", *table, "", *_notes(comparison)]))


def _notes(comparison: Comparison) -> list[str]:
    lines = [comparison.basis, *comparison.cautions]
    if extra := [name for name in comparison.metrics if name not in comparison.main_metrics]:
        lines.append(f"The files of `anyrank report` also have: {', '.join(extra)}.")
    left_out = [f"  {_described(run)}" for run in comparison.unfinished]
    return [*lines, "", "Left out of the means:", *left_out] if left_out else lines


def _described(run: RunSummary) -> str:
    return f"{run.name}: {run.status}" + (f" ({run.detail})" if run.detail else "")


def _csv_rows(comparison: Comparison) -> Iterator[Sequence[object]]:
    headings = [f"{metric} {part}" for metric in comparison.metrics for part in ("mean", "std")]
    yield ["rank", *comparison.keys, "n", *headings, "seeds", "remarks", "runs", "details"]
    for group in comparison.groups:
        scores = map(group.scores.get, comparison.metrics)
        yield [
            group.rank,
            *map(group.settings.get, comparison.keys),
            len(group.finished),
            *(getattr(score, part, None) for score in scores for part in ("mean", "deviation")),
            " ".join(run.seed for run in group.finished),
            group.remarks,
            " | ".join(run.name for run in group.runs),
            " | ".join(_described(run) for run in group.runs if run.detail),
        ]


def _page(comparison: Comparison, title: str) -> str:
    """One HTML file that needs no network."""
    groups = comparison.groups
    # For the budgets, every group gets one run, best group first, before any gets a second.
    by_group = ([(index, run) for run in group.runs] for index, group in enumerate(groups))
    runs = [item for turn in zip_longest(*by_group) for item in turn if item]
    curves = _curves(runs)
    pictures, pictures_left_out = _latest_pictures(runs)
    # Steps of the golden angle keep neighbours in the ranking far apart in hue.
    legend = [
        {"label": comparison.label(group), "colour": f"hsl({(215 + n * 137.5) % 360} 60% 50%)"}
        for n, group in enumerate(groups)
    ]
    here = Path(__file__).parent
    script = "".join((here / name).read_text("utf-8") for name in ("charts.js", "page.js"))
    settings = [set(group.settings.items()) for group in groups]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(here), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("page.html").render(
        MISSING=MISSING,
        isfinite=math.isfinite,
        number_style=number_style,
        title=title,
        comparison=comparison,
        data={"rankedOn": comparison.ranked_on, "groups": legend, "runs": curves},
        left_out=len(runs) - len(curves),
        pictures=pictures,
        pictures_left_out=pictures_left_out,
        shared=set.intersection(*settings) if settings else set(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _curves(runs: list[tuple[int, RunSummary]]) -> list[dict[str, Any]]:
    """Of those runs that fit the budget."""
    limit = max(30, min(300, _POINTS_PER_METRIC // max(1, len(runs))))
    shown, spent = [], 0
    for group, run in runs:
        if spent > _HISTORY_BUDGET_BYTES:
            break
        with suppress(Exception):  # The run's scores are in run.json, and still stand.
            spent += min(size := history_bytes(run.path), RUN_BUDGET_BYTES)
            parent = run.record.parent
            entry = {
                "group": group,
                "seed": run.seed,
                "fold": [f"{key}={run.fold[key]}" for key in run.fold if key != "seed"],
                "status": run.status,
                "fork": parent and {"parent": Path(parent["path"]).name, "step": parent["step"]},
                "sampled": size > RUN_BUDGET_BYTES,
                "curves": {
                    name: [(step, float(f"{value:.5g}")) for step, value in thinned(curve, limit)]
                    for name, curve in read_curves(run.path).items()
                },
            }
            shown.append(entry)
    return shown


def _latest_pictures(runs: list[tuple[int, RunSummary]]) -> tuple[list[dict[str, Any]], int]:
    """Those that fit the budget, and how many are left out. A damaged file counts as left out."""
    shown: list[dict[str, Any]] = []
    total = spent = pixels = 0
    for group, run in runs:
        latest = {picture.name: picture for picture in pictures_in(run.path)}
        total += len(latest)
        for _, picture in sorted(latest.items())[:_MAX_PICTURES_PER_RUN]:
            if spent > _PICTURE_BUDGET_BYTES or pixels > _PICTURE_BUDGET_PIXELS:
                break
            with suppress(Exception), Image.open(picture.path_in(run.path), "r", ["PNG"]) as file:
                pixels += file.width * file.height
                # Encoding it anew leaves all else in the file out.
                file.thumbnail((_MAX_SIDE, _MAX_SIDE))
                file.save(encoded := io.BytesIO(), "png")
                spent += len(data := base64.b64encode(encoded.getvalue()).decode())
                shown.append(dict(picture._asdict(), group=group, run=run.name, data=data))
    return shown, total - len(shown)
