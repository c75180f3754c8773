"""The guides as a reader follows them, and the site that is built from the manual."""

import re
import shlex
import string
import subprocess
import sys

import pandas as pd
import pytest
import timm
from sklearn.metrics import roc_auc_score

from tests import chats
from tests.support import ANYRANK, BIN, EXAMPLES, ROOT, run_command

pytestmark = pytest.mark.slow

DOCS = ROOT / "docs"
GUIDES = [DOCS / "index.md", *sorted(DOCS.glob("guides/*.md"))]
BLOCK = re.compile(r"(?:as `(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.S | re.M)
NUMBER = r"\d[\d,.]*(?:e[-+]\d+)?"
PYTHON = """import sys
for line in sys.argv[1:]:
    exec(compile(line, "<guide>", "single"))
"""


def assert_printed(shown, output):
    """Each shown line is there, apart from its figures, its spacing and what … leaves out."""
    printed = [" ".join(line.split()) for line in output.splitlines()]
    for line in shown:
        pieces = [re.split(NUMBER, part) for part in " ".join(line.split()).split("…")]
        pattern = ".*".join(NUMBER.join(map(re.escape, words)) for words in pieces)
        assert any(re.fullmatch(pattern, text) for text in printed), f"{line}\nis not in:\n{output}"


def save_tiny_models(folder, page, monkeypatch):
    """A folder with a pretrained model's name is taken in its place."""
    for letter in string.ascii_letters + string.digits + ".,?+=":
        monkeypatch.setitem(
            chats.VOCABULARY, letter, chats.VOCABULARY.get(letter, len(chats.VOCABULARY))
        )
    monkeypatch.setitem(chats._SIZES, "vocab_size", len(chats.VOCABULARY))
    for name in set(re.findall(r"model\.path=(\S+)", page)):
        if "resnet" in name:
            timm.models.save_for_hf(timm.create_model("test_resnet"), folder / name)
        else:
            kind = next((kind for kind in ("bert", "t5") if kind in name), "llama")
            chats.save_base(folder / name, kind)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide_prints_what_it_shows(guide, spawn, tmp_path, monkeypatch, capfd):
    page, folder = guide.read_text().replace("s3://", f"file://{tmp_path}/"), tmp_path
    blocks = BLOCK.findall(page)
    assert {"console", "pycon"} & {language for _, language, _ in blocks}
    if "make_data.py" in page:
        spawn(sys.executable, EXAMPLES / "make_data.py").finish()
    save_tiny_models(folder, page, monkeypatch)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "dpo", raising=False)
    for name, language, text in blocks:
        if name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        for step in text.replace("\\\n", "").split("$ ")[1:] if language == "console" else ():
            command, *shown = step.splitlines()
            program, *words = shlex.split(command)
            if program == "cd":
                folder /= words[0]
                continue
            assert program == "anyrank"
            if "model.path=" in page:  # A new process would import timm or transformers again.
                assert run_command(*words) == 0
                assert_printed(shown, capfd.readouterr().out)
                continue
            process = spawn(*ANYRANK, *words, cwd=folder)
            assert_printed(shown, process.finish("failure" if "\nerror:" in step else 0))
    if lines := "".join(text for _, kind, text in blocks if kind == "pycon").splitlines():
        typed = [line.removeprefix(">>> ") for line in lines if line.startswith(">>> ")]
        output = spawn(sys.executable, "-c", PYTHON, *typed).finish()
        assert_printed([line for line in lines if not line.startswith(">>> ")], output)
    if guide.stem == "tables":
        found = pd.read_csv(folder / "predictions.csv").merge(
            pd.read_csv(folder / "new.csv"), on="patient"
        )
        assert len(found) == 1000
        assert roc_auc_score(found["outcome"] == "relapse", found["probability_relapse"]) > 0.9


def build(source, site):
    command = [BIN / "sphinx-build", "--quiet", "--fail-on-warning", source, site]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_the_site_builds_with_every_page_in_its_sidebar_and_its_search(tmp_path):
    built = build(DOCS, tmp_path)
    assert built.returncode == 0, built.stderr
    start, search = ((tmp_path / name).read_text() for name in ("index.html", "searchindex.js"))
    for page in {*DOCS.rglob("*.md")} - {DOCS / "index.md"}:
        assert f'href="{page.relative_to(DOCS).with_suffix(".html")}"' in start
    assert all(f'"{stem}"' in search for stem in ("imbal", "stratifi", "accumul"))


def test_a_broken_link_fails_the_site(tmp_path):
    (tmp_path / "conf.py").write_text((DOCS / "conf.py").read_text())
    (tmp_path / "index.md").write_text("# Start\n\n[a](gone.md), [b](index.md#nowhere)\n")
    built = build(tmp_path, tmp_path / "site")
    assert built.returncode != 0
    assert "gone" in built.stderr and "nowhere" in built.stderr


def test_the_links_beside_the_site_lead_to_files():
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/results.md"):
        targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        assert [name for name in targets if not (page.parent / name).exists()] == []


def test_the_manual_stays_short():
    pages = {ROOT / "README.md", *DOCS.rglob("*.md")} - {DOCS / "reference/keys.md"}
    assert sum(len(page.read_text().split()) for page in pages) <= 25_000
