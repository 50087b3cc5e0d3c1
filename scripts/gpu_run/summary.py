"""The Markdown report, made from the logs alone, so that it covers steps that ran apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_run.jobs import Record, parse

_TAIL = 60  # lines of a job's output


@dataclass
class Job:
    """Jobs named `name/1`, `name/2` and so on are shares of one list, and are merged."""

    outcomes: dict[str, str] = field(default_factory=dict)  # of each item
    texts: dict[str, str] = field(default_factory=dict)
    running: set[tuple[str, str]] = field(default_factory=set)  # shares and their items
    output: dict[str, list[str]] = field(default_factory=dict)  # of each share
    statuses: list[tuple[str, int | None]] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    left_out: str = ""

    def add(self, share: str, record: Record) -> None:
        name = record.get("name", "")
        match record["kind"]:
            case "command":
                self.commands.append(record["text"])
            case "left out":
                self.left_out = record["reason"]
            case "planned":
                self.outcomes |= {n: self.outcomes.get(n, "not reached") for n in record["names"]}
            case "began":
                self.outcomes[name] = "cut short"
                self.running.add((share, name))
            case "ended":
                self.running.discard((share, name))
                self._end(name, record["outcome"], record["text"])
            case "exit":
                status = record["status"]
                self.statuses.append((share, status))
                for each in [each for each in self.running if each[0] == share]:
                    self.running.remove(each)
                    if status is not None:
                        self._end(each[1], "failed", f"Its process ended with status {status}.")

    def _end(self, name: str, outcome: str, text: str) -> None:
        if self.outcomes.get(name) != "failed":
            self.outcomes[name] = outcome
        if text not in self.texts.get(name, ""):
            self.texts[name] = f"{self.texts.get(name, '')}\n{text}".strip()

    @property
    def verdict(self) -> str:
        statuses = [status for _, status in self.statuses]
        if "failed" in self.outcomes.values() or any(statuses):
            return "FAILED"
        if not self.commands:
            return "NOT RUN"
        if None in statuses or self.left_out:
            return "OUT OF TIME"
        if len(statuses) < len(self.commands):
            return "UNFINISHED"
        return "ALL SKIPPED" if set(self.outcomes.values()) == {"skipped"} else "passed"

    def details(self) -> Iterator[str]:
        for outcome in ("skipped", "cut short", "not reached"):
            groups: dict[str, list[str]] = {}
            for name in (name for name, each in self.outcomes.items() if each == outcome):
                groups.setdefault(self.texts.get(name, ""), []).append(name)
            for reason, names in groups.items():
                listed = ", ".join(f"`{name}`" for name in names[:12]) + ", ..." * (len(names) > 12)
                yield f"{len(names)} {outcome}{f' ({reason})' if reason else ''}: {listed}"
        for name, outcome in self.outcomes.items():
            if outcome == "failed":
                yield f"`{name}` failed:\n\n{_block([self.texts[name]])}"
        troubled = {share for share, status in self.statuses if status != 0}
        for share, lines in self.output.items():
            if share in troubled or not self.outcomes:
                yield _block([f"$ {self.commands[0]}", *lines[-_TAIL:]])


@dataclass
class Run:
    """One run of a step."""

    title: str
    seconds: float | None = None
    jobs: dict[str, Job] = field(default_factory=dict)
    tables: dict[str, list[dict[str, str]]] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        """A job that the host cannot run fails no step, unless none ran."""
        verdicts = {job.verdict for job in self.jobs.values()}
        if any("time" in job.left_out for job in self.jobs.values()):
            verdicts.add("OUT OF TIME")
        if self.seconds is None:
            verdicts.add("UNFINISHED")
        order = ("FAILED", "OUT OF TIME", "UNFINISHED", "ALL SKIPPED", "passed")
        verdict = next((each for each in order if each in verdicts), "NOT RUN")
        return "passed in part" if verdict == "passed" and "NOT RUN" in verdicts else verdict

    def overview(self) -> str:
        rows = []
        for name, job in self.jobs.items():
            counts = [f"{count} {each}" for each, count in Counter(job.outcomes.values()).items()]
            rows.append([name, job.verdict, ", ".join(filter(None, [*counts, job.left_out]))])
        return _table(["Job", "Result", "Items"], rows)


def read(log: Path) -> list[Run]:
    runs: list[Run] = []
    for line in log.read_text("utf-8", "replace").split("\n") if log.exists() else ():
        share, _, text = line.partition("\t")
        record = parse(text) or {"kind": None}
        if record["kind"] == "step":
            runs.append(Run(record["title"]))
        elif not runs or not text:
            continue
        elif record["kind"] == "done":
            runs[-1].seconds = record["seconds"]
        elif record["kind"] == "row":
            runs[-1].tables.setdefault(record["table"], []).append(record["cells"])
        elif share:
            job = runs[-1].jobs.setdefault(share.partition("/")[0], Job())
            if record["kind"]:
                job.add(share, record)
            elif job.commands:
                job.output.setdefault(share, []).append(text)
    return runs


def _block(lines: Sequence[str]) -> str:
    return "\n".join(["````", *lines, "````"])


def _table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def markdown(logs: Mapping[str, Path]) -> str:
    rows, parts = [], []
    for step, log in logs.items():
        runs = read(log)
        if not runs:
            rows.append([step, "NOT RUN: it has not been started with this folder", ""])
        for run in runs:
            rows.append([step, run.verdict, "" if run.seconds is None else f"{run.seconds:.0f}"])
            parts += [f"## {step}", f"{run.title}. All output is in `{log.name}`.", run.overview()]
            for title, cells in run.tables.items():
                parts += [f"### {title}", _table(list(cells[0]), (row.values() for row in cells))]
            for name, job in run.jobs.items():
                if details := list(job.details()):
                    parts += [f"### {name}", *details]
    return "\n\n".join(["# GPU report", _table(["Step", "Result", "Seconds"], rows), *parts]) + "\n"
