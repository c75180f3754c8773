"""The benchmark's results as Markdown tables and a chart."""

import math
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

Results = dict[str, Any]
TITLES = {
    "mlp": "Own MLP",
    "resnet": "Own ResNet-18",
    "gpt2": "Own GPT-2",
    "net": "Net",
    "pyramidnet": "PyramidNet-110",
    "regression": "Regression",
}
# The speed over the fastest rival that each workload must reach.
_OVER_RIVALS = {"mlp": 1.0, "resnet": 1.15, "gpt2": 1.15, "net": 1.5, "pyramidnet": 1.2}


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
    for name, (run,) in results.get("cifar10", {}).items():
        wanted = "" if name == "cifar10_fast" else "88%"
        verdict = wanted and ("yes" if run["accuracy"] >= 0.88 else "no")
        lines.append(
            f"| Test accuracy of `{name}` | {run['accuracy']:.2%} | {wanted} | {verdict} |"
        )
    return "\n".join(lines)


def targets(results: Results) -> list[tuple[str, float, float]]:
    """Each measure, its value, and its bound; a negative bound is an upper one."""
    rows = []

    def compare(measure: str, section: str, a: str, b: str, bound: float, *figure: str) -> None:
        if {a, b} <= results.get(section, {}).keys():
            ratio = middle(results, section, a, *figure) / middle(results, section, b, *figure)
            rows.append((measure, ratio, bound))

    for section, bound in _OVER_RIVALS.items():
        for ours in (name for name in results.get(section, {}) if name.startswith("anyrank")):
            rivals = [n for n in results[section] if n.endswith(ours[-4:]) and "anyrank" not in n]
            rival = max(rivals, key=lambda name: middle(results, section, name))
            compare(f"{TITLES[section]}: {ours} against {rival}", section, ours, rival, bound)
    for section in ("net", "pyramidnet"):
        for ours, bound in (("anyrank bf16", 2.5), ("anyrank fp32", 1.6)):
            measure = f"{TITLES[section]}: {ours} against the plain script"
            compare(measure, section, ours, "plain fp32", bound)
    compare("Regression against Lightning", "regression", "anyrank fp32", "lightning fp32", 6)
    compare(
        "Regression step time over a bare loop", "regression", "bare fp32", "anyrank fp32", -1.3
    )
    compare("`debug=dry_run` over a one-step script", "start", "anyrank", "script", -1.3, "seconds")
    for precision in ("bf16", "fp32"):
        measure = f"Two one-thread ranks against one, in {precision}"
        compare(measure, "ranks", f"two {precision}", f"one {precision}", 1.5)
    compare("A sweep of 20 tiny jobs over one", "sweep", "20 jobs", "one job", -4, "seconds")
    measure = "Time of `cifar10_muon` over `cifar10_fast`"
    compare(measure, "cifar10", "cifar10_muon", "cifar10_fast", -1, "seconds")
    compare("Step time of `trainer.bitwise`", "bitwise", "default", "bitwise", -1.3)
    for section, title in TITLES.items():
        for ours in ("anyrank bf16", "anyrank fp32"):
            measure = f"Peak memory of {title} in {ours[-4:]} over plain"
            compare(measure, section, ours, "plain fp32", -1.2, "peak_mb")
    if "mnist" in results:
        # A run that ends below 99.0% never gets there. The plain script is let off that rule.
        times = [
            run["seconds"] if run["accuracy"] >= 0.99 else math.inf
            for run in results["mnist"]["anyrank"]
        ]
        rows.append(
            (
                "Time to 99.0% on MNIST",
                middle(results, "mnist", "plain", "seconds") / median(times),
                4,
            )
        )
    return rows


def draw_chart(results: Results, path: Path) -> None:
    sections = [section for section in TITLES if section in results]
    if not sections:
        return
    columns = min(len(sections), 3)
    rows = math.ceil(len(sections) / columns)
    figure = Figure(figsize=(3.8 * columns, 2.4 * rows), layout="constrained")
    for number, section in enumerate(sections, 1):
        axes = figure.add_subplot(rows, columns, number)
        names, plain = list(results[section]), middle(results, section, "plain fp32")
        ratios = [middle(results, section, name) / plain for name in names]
        colours = ["#1f6feb" if name.startswith("anyrank") else "#b0b7c0" for name in names]
        axes.bar_label(axes.barh(names, ratios, color=colours), fmt="%.2f×", padding=3)
        axes.set(title=TITLES[section], xlim=(0, 1.25 * max(ratios)), xlabel="speed over plain")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(results["machine"]["name"], fontsize=9)
    figure.savefig(path, dpi=110)
