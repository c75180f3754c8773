"""The source as docs/architecture.md describes it: its files, their imports and their size."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name

from tests.support import ROOT

ORDER = """cli api > commands > launch > loop > engines loggers > reports > tasks optim > data
    > runs > config > general_util"""
LEVELS = {name: level for level, row in enumerate(ORDER.split(">")) for name in row.split()}
# Lines. Before raising one, look for what the new code replaces.
CEILINGS = {
    "data": 9_000,
    "general_util": 3_250,
    "models": 850,
    "trainer": 750,
    "trainer/commands": 5_000,
    "trainer/config": 2_800,
    "trainer/engines": 5_500,
    "trainer/launch": 1_450,
    "trainer/loop": 4_250,
    "trainer/optim": 300,
    "trainer/reports": 2_000,
    "trainer/runs": 3_700,
    "trainer/tasks": 2_350,
}
MAX_LINES, MAX_STATEMENTS, MAX_FILES = 40_800, 26_450, 240
SOURCE = [
    path
    for top in ("data", "general_util", "models", "trainer")
    for path in (ROOT / top).rglob("*.py")
]


def imports_by_module():
    names = {
        path: ".".join(("anyrank", *path.relative_to(ROOT).with_suffix("").parts))
        for path in SOURCE
    }
    modules = {name.removesuffix(".__init__") for name in names.values()}
    found = {}
    for path, name in names.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                members = [f"{base}.{alias.name}" for alias in node.names]
                imported |= {member if member in modules else base for member in members}
        found[name.removesuffix(".__init__")] = imported & modules
    return found


def part_of(module):
    return module.removeprefix("anyrank.").removeprefix("trainer.").partition(".")[0]


def test_imports_run_down_the_order_and_never_in_a_circle():
    graph = imports_by_module()
    assert "anyrank.trainer.loop.evaluation" in graph["anyrank.trainer.loop.loop"]
    for module, imported in graph.items():
        part = part_of(module)
        for other in {part_of(name) for name in imported} - {part}:
            assert part != "models", module
            assert other == "models" or LEVELS[part] < LEVELS[other], f"{module} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()


def test_each_folder_stays_below_its_ceiling():
    lines, statements = Counter(), 0
    for path in SOURCE:
        text, folders = path.read_text(), path.relative_to(ROOT).parent.parts
        lines["/".join(folders[: 2 if folders[0] == "trainer" else 1])] += len(text.splitlines())
        statements += sum(
            isinstance(node, ast.stmt)
            and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
            for node in ast.walk(ast.parse(text))
        )
    assert {name: count for name, count in lines.items() if count > CEILINGS.get(name, 0)} == {}
    assert lines.total() <= MAX_LINES
    assert statements <= MAX_STATEMENTS
    assert len(SOURCE) <= MAX_FILES


def test_the_architecture_page_gives_the_job_of_every_file():
    named = set()
    for section in (ROOT / "docs/architecture.md").read_text().split("\n## "):
        folder = re.match(r"(?:`(.+)`)?", section)[1] or ""
        for cell in re.findall(r"^\| (`.+?`) \|", section, re.MULTILINE):
            named |= {ROOT / folder / name for name in re.findall(r"`(.+?)`", cell)}
    assert {path for path in SOURCE if path.stem != "__init__"} - named == set()
    assert [path for path in named if not path.exists()] == []


def test_the_top_of_trainer_holds_only_the_entry_points():
    assert {p.stem for p in (ROOT / "trainer").glob("*.py")} == {
        "__init__",
        "api",
        "cli",
        "loggers",
    }


def test_the_loop_knows_neither_engines_nor_settings():
    tree = ast.parse((ROOT / "trainer/loop/loop.py").read_text())
    nodes = list(ast.walk(tree))
    asked = {
        n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "engine"
    }
    assert asked == {"train_step", "base_rate"}
    assert not re.search(
        "settings|config|isinstance|deepspeed|fsdp|pipeline", ast.unparse(tree), re.I
    )


def test_the_planning_code_imports_no_torch():
    names = [
        "reports.report",
        "commands.sweep",
        "launch.slurm_submit",
        "config.compose",
        "commands.train",
        "commands.evaluate",
        "commands.replay",
        "commands.fork",
        "commands.verify",
    ]
    program = "".join(f"import anyrank.trainer.{name}\n" for name in names)
    program += "import sys; print('torch' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, timeout=60) == b"False\n"
    )
