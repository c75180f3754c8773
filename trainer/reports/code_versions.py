"""Telling whether runs were trained by the same code."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...general_util.files import file_sha256, json_sha256
from ..storage.run_folder import Run

_MAX_DIFF_BYTES = 16 * 2**20


@dataclass(frozen=True)
class CodeVersion:
    """What one attempt recorded of the user's code."""

    sha256: str | None
    commit: str | None
    diff_file: Path | None
    modules: dict[str, str] | None = None

    @cached_property
    def git_state(self) -> str | None:
        if not self.commit:
            return None
        if not self.diff_file:
            return f"commit {self.commit[:12]}"
        try:
            usable = self.diff_file.is_file() and self.diff_file.stat().st_size <= _MAX_DIFF_BYTES
            changes = file_sha256(self.diff_file)[:12] if usable else "(lost)"
        except OSError:
            changes = "(lost)"
        return f"commit {self.commit[:12]} with uncommitted changes {changes}"


def code_versions(run: Run) -> list[CodeVersion]:
    versions = []
    for attempt in attempts_that_count(run):
        sha256, commit, diff = (
            value if isinstance(value := attempt.get(key), str) else None
            for key in ("code_sha256", "git_commit", "git_diff")
        )
        diff_file = run.path / os.path.basename(diff) if diff else None
        modules = attempt["modules"] if isinstance(attempt.get("modules"), dict) else None
        if modules is not None and isinstance(defined := attempt.get("definitions"), dict):
            modules = modules | defined
        versions.append(CodeVersion(sha256, commit, diff_file, modules))
    return versions


def attempts_that_count(run: Run) -> list[dict]:
    """Leaves out an attempt whose steps were all trained again by the next one."""
    attempts = [attempt for attempt in run.stored.attempts if isinstance(attempt, dict)]
    return [
        attempt
        for attempt, later in zip(attempts, [*attempts[1:], {}], strict=False)
        if "start_step" not in later or later["start_step"] != attempt.get("start_step")
    ]


def code_labels(runs: Sequence[Sequence[CodeVersion]]) -> list[tuple[str, ...]]:
    """For each run, the versions that trained it, in terms that compare across these runs.

    The modules that they all imported decide. Without any, the checksum of all the source does,
    and runs from before there was one have only git's word.
    """
    have_checksums = all(version.sha256 for run in runs for version in run)

    imported = [version.modules for run in runs for version in run]
    # An import that only some runs reached, such as a logger's, sets none of them apart.
    everywhere = [set(modules or ()) for modules in imported] or [set()]
    shared = sorted(set.intersection(*everywhere))

    def label(version: CodeVersion) -> str | None:
        if shared and version.modules:
            return f"modules {json_sha256([version.modules[name] for name in shared])[:12]}"
        return f"source {str(version.sha256)[:12]}" if have_checksums else version.git_state

    return [tuple(dict.fromkeys(filter(None, map(label, run)))) for run in runs]


def differing_pair(runs: Sequence[Sequence[CodeVersion]]) -> tuple[int, int] | None:
    """The indices of two runs that are known to differ. One that recorded nothing never is."""
    with_checksums = [i for i, run in enumerate(runs) if all(version.sha256 for version in run)]
    for indices in (with_checksums, list(range(len(runs)))):
        labels = code_labels([runs[i] for i in indices]) if len(indices) > 1 else []
        examples = {label: i for i, label in zip(indices, labels, strict=False) if label}
        if len(examples) > 1:
            first, second, *_ = examples.values()
            return first, second
    return None


def edited_between(runs: Sequence[Sequence[CodeVersion]]) -> tuple[int, int] | None:
    """The indices of two runs that ended with one module in two versions, whatever they trained."""
    first: dict[str, tuple[int, str]] = {}
    for index, run in enumerate(runs):
        for name, checksum in ((run[-1].modules if run else None) or {}).items():
            other, expected = first.setdefault(name, (index, checksum))
            if checksum != expected:
                return other, index
    return None
