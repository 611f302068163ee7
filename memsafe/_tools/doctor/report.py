"""Runs every check, and shows the facts with the findings."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from memsafe._base.text import Tabular, format_bytes
from memsafe._system.page_files import PageFiles
from memsafe._tools.doctor import checks, settings
from memsafe._tools.doctor.facts import Facts, Finding, read_facts

# What ends a run comes before what slows it.
_CHECKS = (
    checks.full_limits,
    checks.strict_overcommit,
    checks.page_file,
    checks.shared_memory,
    checks.gpus,
    checks.open_files,
    checks.processes,
    settings.allocator,
    settings.threads,
    checks.memory_compression,
)


@dataclass(frozen=True)
class Report(Tabular):
    facts: Facts
    findings: tuple[Finding, ...]

    def to_json(self) -> dict[str, object]:
        facts, machine = self.facts, self.facts.machine
        return {
            "binding": machine.binding.name,
            "headroom_bytes": machine.headroom_bytes,
            **dataclasses.asdict(machine),
            "page_files": facts.page_files and dataclasses.asdict(facts.page_files),
            "compressed_bytes": facts.compressed_bytes,
            "environment": dict(facts.environment),
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
        }

    def _rows(self) -> Sequence[tuple[str, str]]:
        facts = self.facts
        rows = list(facts.machine._rows())
        if facts.page_files:
            rows.append(("page file", _page_file_settings(facts.page_files)))
        if facts.compressed_bytes:
            rows.append(("compressed", format_bytes(facts.compressed_bytes)))
        rows += (("setting", f"{name}={value}") for name, value in facts.environment.items())
        for number, finding in enumerate(self.findings, 1):
            rows += ((f"finding {number}", finding.message), ("  fix", finding.fix))
        return rows if self.findings else [*rows, ("findings", "none")]


def examine(facts: Facts | None = None) -> Report:
    """Judge the given facts, or else this machine. Nothing is changed."""
    facts = facts or read_facts()
    return Report(facts, tuple(finding for check in _CHECKS for finding in check(facts)))


def _page_file_settings(files: PageFiles) -> str:
    if not files.maximum_bytes:
        return "settings unknown" if files.maximum_bytes is None else "switched off"
    start = "sized by Windows" if files.system_managed else f"from {format_bytes(files.initial_bytes)}"
    return f"{start}, up to {format_bytes(files.maximum_bytes)}"
