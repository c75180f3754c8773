"""Tables for a paper: Markdown, LaTeX, a baseline, and the names of variants."""

import html
import re
import statistics

import pytest
from markdown_it import MarkdownIt

from anyrank.general_util.errors import UserError
from anyrank.trainer.reports.report import report
from tests.support import snapshot

NAME = r"a_b_ %&#$x$|\|~~c~~^<i>*d*[e](f) `g` {h}--"


@pytest.fixture
def ablation(write_run):
    scores = {"full": [0.9, 0.94], "full_wide": [0.95, 0.99], "small": [0.5, 0.7]}
    for width, (name, values) in enumerate(scores.items()):
        for seed, acc in enumerate(values):
            write_run({"_label_": [f"variant={name}"], "model.width": width, "seed": seed}, acc=acc)
    return scores


def rendered(markdown):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    rows = [re.findall("<t[hd]>(.*)</t[hd]>", row) for row in page.split("<tr>")[1:]]
    assert not any("<" in cell for row in rows for cell in row)
    return [list(map(html.unescape, row)) for row in rows]


def test_a_row_has_its_name_mean_spread_and_difference(ablation, sweep, capsys):
    before = snapshot(sweep)
    heading, *rows = rendered(report([sweep], None, kind="markdown", baseline="full"))
    assert heading == ["#", "variant", "n", "val/acc", "Δ val/acc"]
    assert [row[1] for row in rows] == ["full_wide", "full", "small"]
    for _, name, n, score, difference in rows:
        mean, spread = statistics.mean(ablation[name]), statistics.stdev(ablation[name])
        assert (n, score) == ("2", f"{mean:.4f} ± {spread:.4f}")
        assert difference == ("baseline" if name == "full" else f"{mean - 0.92:+.4f}")
    printed = capsys.readouterr()
    assert not printed.out and "Ranked on val/acc" in printed.err
    assert snapshot(sweep) == before
    assert "-0.3200" in report([sweep], None, baseline="variant=full")


def test_a_key_that_the_variant_does_not_settle_keeps_its_column(ablation, write_run, sweep):
    write_run({"_label_": ["variant=small"], "model.width": 2, "optimizer.lr": 1})
    assert rendered(report([sweep], None, kind="markdown"))[0][1:3] == ["variant", "optimizer.lr"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "ful"}, "matches 2 rows"),
        ({"baseline": "large"}, "(?s)matches 0 rows.*'variant=small'"),
        ({"baseline": "broken"}, "has no finished run"),
        ({"output": "here", "kind": "latex"}, "writes no files"),
    ],
)
def test_what_cannot_be_meant_is_refused(ablation, write_run, sweep, options, message):
    write_run({"_label_": ["variant=broken"]}, status="failed")
    with pytest.raises(UserError, match=message):
        report([sweep], **{"output": None} | options)


def test_names_stay_text(write_run, sweep):
    write_run({"model.tag": f"{NAME}\nz"})
    write_run({"model.tag": "plain"}, acc=0.1)
    assert rendered(report([sweep], None, kind="markdown"))[1][1] == rf"{NAME}\nz"
    assert report([sweep], None, kind="latex").splitlines() == [
        r"\begin{tabular}{llll}",
        r"\hline",
        r"\# & model.tag & n & val/acc \\",
        r"\hline",
        r"1 & a\_b\_ \%\&\#\$x\$\textbar{}\textbackslash{}\textbar{}"
        r"\textasciitilde{}\textasciitilde{}c\textasciitilde{}\textasciitilde{}\textasciicircum{}"
        r"\textless{}i\textgreater{}{*}d{*}{[}e{]}(f) \textasciigrave{}g\textasciigrave{} "
        r"\{h\}{-}{-}\textbackslash{}nz & 1 & 0.5000 \\",
        r"2 & plain & 1 & 0.1000 \\",
        r"\hline",
        r"\end{tabular}",
    ]
