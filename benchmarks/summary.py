"""The benchmark's results as Markdown tables and a chart."""

import math
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

Results = dict[str, Any]
TITLES = {"net": "Net", "pyramidnet": "PyramidNet-110", "regression": "Regression"}


def middle(results: Results, section: str, name: str, figure: str = "samples_per_s") -> float:
    return median(run[figure] for run in results[section][name])


def spread(runs: list[dict[str, float]], figure: str) -> str:
    values = [run[figure] for run in runs if figure in run]
    if not values:
        return ""
    digits = 0 if median(values) >= 100 else 1
    low, mid, high = (
        f"{value:,.{digits}f}" for value in (min(values), median(values), max(values))
    )
    return f"{mid} ({low}–{high})"


def summarise(results: Results) -> str:
    machine = results["machine"]
    rates = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {k}" for k, rate in machine["rates"].items())
    lines = [f"{machine['name']}; large matrix products reach {rates}.", ""]
    lines.append(
        "| Section | Contender | Samples/s | × first | Process, s | × first "
        "| Peak MB | × first | Of matmul rate |"
    )
    lines.append("| --- " * 9 + "|")
    for section, contenders in results.items():
        for name, runs in contenders.items() if section != "machine" else ():
            cells = [TITLES.get(section, section), name]
            for figure in ("samples_per_s", "seconds", "peak_mb"):
                first = next(iter(contenders))
                known = figure in runs[0] and figure in contenders[first][0]
                ratio = known and middle(results, section, name, figure) / middle(
                    results, section, first, figure
                )
                cells += [spread(runs, figure), f"{ratio:.2f}" if known else ""]
            flops = machine["flops"].get(section)
            share = flops and flops * middle(results, section, name) / machine["rates"][name[-4:]]
            lines.append(f"| {' | '.join(cells)} | {f'{share:.0%}' if share else ''} |")
    lines += ["", "| Measure | Reached | Must reach | Met |", "| --- | --- | --- | --- |"]
    for measure, value, bound in targets(results):
        met = value >= bound if bound > 0 else value <= -bound
        wanted = f"{bound}×" if bound > 0 else f"at most {-bound}×"
        lines.append(f"| {measure} | {value:.2f}× | {wanted} | {'yes' if met else 'no'} |")
    return "\n".join(lines)


def targets(results: Results) -> list[tuple[str, float, float]]:
    """Each measure, its value, and its bound; a negative bound is an upper one."""
    rows = []

    def compare(measure: str, section: str, a: str, b: str, bound: float, *figure: str) -> None:
        if {a, b} <= results.get(section, {}).keys():
            ratio = middle(results, section, a, *figure) / middle(results, section, b, *figure)
            rows.append((measure, ratio, bound))

    for section, over_rivals in (("net", 1.5), ("pyramidnet", 1.2)):
        title = TITLES[section]
        for precision, over_plain in (("bf16", 2.5), ("fp32", 1.6)):
            ours = f"anyrank {precision}"
            if ours in results.get(section, {}):
                rivals = [f"{loop} {precision}" for loop in ("lightning", "accelerate")]
                rival = max(rivals, key=lambda name: middle(results, section, name))
                compare(
                    f"{title} in {precision} against plain", section, ours, "plain fp32", over_plain
                )
                compare(f"{title} against {rival}", section, ours, rival, over_rivals)
    compare("Regression against Lightning", "regression", "anyrank fp32", "lightning fp32", 6)
    compare(
        "Regression step time over a bare loop", "regression", "bare fp32", "anyrank fp32", -1.3
    )
    compare("`debug=dry_run` over a one-step script", "start", "anyrank", "script", -1.3, "seconds")
    for precision in ("bf16", "fp32"):
        measure = f"Two one-thread ranks against one, in {precision}"
        compare(measure, "ranks", f"two {precision}", f"one {precision}", 1.7)
    compare("Step time of `trainer.bitwise`", "bitwise", "default", "bitwise", -1.3)
    for section, title in TITLES.items():
        for ours in ("anyrank bf16", "anyrank fp32"):
            measure = f"Peak memory of {title} in {ours[-4:]} over plain"
            compare(measure, section, ours, "plain fp32", -1.2, "peak_mb")
    if "accuracy" in results:
        # A run that ends below 99.0% never gets there. The plain script is let off that rule.
        times = [
            run["seconds"] if run["accuracy"] >= 0.99 else math.inf
            for run in results["accuracy"]["anyrank"]
        ]
        rows.append(
            (
                "Time to 99.0% on MNIST",
                middle(results, "accuracy", "plain", "seconds") / median(times),
                4,
            )
        )
    return rows


def draw_chart(results: Results, path: Path) -> None:
    sections = [section for section in TITLES if section in results]
    if not sections:
        return
    figure = Figure(figsize=(3.6 * len(sections), 2.6), layout="constrained")
    for axes, section in zip(
        figure.subplots(1, len(sections), squeeze=False)[0], sections, strict=True
    ):
        names, plain = list(results[section]), middle(results, section, "plain fp32")
        ratios = [middle(results, section, name) / plain for name in names]
        colours = ["#1f6feb" if name.startswith("anyrank") else "#b0b7c0" for name in names]
        axes.bar_label(axes.barh(names, ratios, color=colours), fmt="%.2f×", padding=3)
        axes.set(title=TITLES[section], xlim=(0, 1.25 * max(ratios)), xlabel="speed over plain")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(results["machine"]["name"], fontsize=9)
    figure.savefig(path, dpi=110)
