"""The import order of docs/architecture.md."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

from tests.support import ROOT

ORDER = """cli api > commands > launch > loop > engines loggers > reports > tasks optim > data
    > runs > config > general_util"""
LEVELS = {name: level for level, row in enumerate(ORDER.split(">")) for name in row.split()}


def imports_by_module():
    paths = [
        p
        for top in ("data", "general_util", "models", "trainer")
        for p in (ROOT / top).rglob("*.py")
    ]
    names = {
        path: ".".join(("anyrank", *path.relative_to(ROOT).with_suffix("").parts)) for path in paths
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
        own = part_of(module)
        for other in {part_of(name) for name in imported} - {own}:
            assert own != "models", module
            assert other == "models" or LEVELS[own] < LEVELS[other], f"{module} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()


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
        "commands.doctor",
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
