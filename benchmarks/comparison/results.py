"""Times, ratios and targets, as Markdown tables and as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

OURS = "ensemble"
RELEASE = "release"
NOT_PEERS = (OURS, RELEASE, "xargs", "ProcessPoolExecutor")
"""The other two keep no record of their tasks, and have only one node."""


@dataclass
class Series:
    """The runs of one contender, in one set-up, on one row's work."""

    row: str
    contender: str
    setup: str
    tasks: int
    runs: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def rate(self) -> float:
        return self.tasks / median(self.runs)

    @property
    def last(self) -> str:
        """Says how the latest run went."""
        return self.failure or f"{self.runs[-1]:.3f} s, {self.tasks / self.runs[-1]:,.1f} a second"

    def fail(self, reason: str) -> None:
        """One bad run spoils the series: its median would be that of the lucky runs."""
        self.failure = reason
        self.runs.clear()


@dataclass(frozen=True)
class Target:
    """Ensemble's rate is to be `factor` times that of the fastest of `rivals`."""

    row: str
    text: str
    factor: float
    rivals: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    row: str
    target: str
    measured: str | None
    verdict: str


def fastest(results: Iterable[Series], row: str, *contenders: str) -> Series | None:
    found = [series for series in results if series.row == row and series.contender in contenders]
    return max((series for series in found if series.runs), key=lambda series: series.rate, default=None)


def judge(target: Target, results: Sequence[Series]) -> Verdict:
    ours, rival = fastest(results, target.row, OURS), fastest(results, target.row, *target.rivals)
    if ours is None or rival is None:
        return Verdict(target.row, target.text, None, "not measured")
    ratio = ours.rate / rival.rate
    # An absent rival cannot turn a miss into a win, but it might have been the fastest.
    absent = [name for name in target.rivals if fastest(results, target.row, name) is None]
    met = f"open: no figure for {', '.join(absent)}" if absent else "met"
    measured = f"{ratio:.3g} x {rival.contender}"
    return Verdict(target.row, target.text, measured, met if ratio >= target.factor else "MISSED")


def lead(series: Series, results: Sequence[Series]) -> float | None:
    """Ensemble's rate over that of `series`."""
    ours = fastest(results, series.row, OURS)
    return ours.rate / series.rate if ours and series.runs else None


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(head))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _cells(series: Series, results: Sequence[Series]) -> list[str]:
    start = [series.contender, series.setup, f"{series.tasks:,}"]
    if not series.runs:
        return [*start, "0", "no figure", "", "", "", ""]
    ratio = lead(series, results)
    return [
        *start,
        str(len(series.runs)),
        f"{median(series.runs):.3f}",
        f"{min(series.runs):.3f}-{max(series.runs):.3f}",
        f"{series.rate:,.1f}",
        f"{1000 / series.rate:,.2f}",
        "" if ratio is None else f"{ratio:.3g} x",
    ]


def _ratios(row: str, results: Sequence[Series]) -> list[str]:
    """Ensemble's rate, and its lead over the best peer and over each contender that is none."""
    if (ours := fastest(results, row, OURS)) is None:
        return [row, "no figure", ""]
    peers = {series.contender for series in results} - set(NOT_PEERS)
    best = fastest(results, row, *peers)
    others = [fastest(results, row, name) for name in NOT_PEERS if name != OURS]
    leads = [f"{ours.rate / each.rate:.3g} x {each.contender}" for each in others if each]
    if best:
        leads.append(f"{ours.rate / best.rate:.3g} x {best.contender}, the best peer")
    return [row, f"{ours.rate:,.1f}", "; ".join(leads)]


def show(titles: dict[str, str], results: Sequence[Series], verdicts: Sequence[Verdict]) -> None:
    head = [
        "Contender",
        "Set-up",
        "Tasks",
        "Runs",
        "Median s",
        "Range s",
        "Tasks/s",
        "ms a task",
        "Ensemble's lead",
    ]
    for row, title in titles.items():
        found = [series for series in results if series.row == row]
        print(f"\n## {row}: {title}\n\n{table(head, [_cells(series, results) for series in found])}")
        if failures := [f"- {s.contender} ({s.setup}): {s.failure}" for s in found if s.failure]:
            print("", *failures, sep="\n")
    if not verdicts:
        lines = [_ratios(row, results) for row in titles]
        print("\n## Ratios\n\n" + table(["Row", "Tasks/s", "Ensemble's lead"], lines))
        return
    lines = [[each.row, each.target, each.measured or "", each.verdict] for each in verdicts]
    print(f"\n## Targets\n\n{table(['Row', 'Target', 'Measured', 'Verdict'], lines)}")


def as_json(results: Sequence[Series], verdicts: Sequence[Verdict]) -> dict[str, Any]:
    def figures(series: Series) -> dict[str, float | None]:
        return {
            "median": median(series.runs) if series.runs else None,
            "rate": series.rate if series.runs else None,
            "lead": lead(series, results),
        }

    return {
        "results": [asdict(series) | figures(series) for series in results],
        "targets": [asdict(verdict) for verdict in verdicts],
    }
