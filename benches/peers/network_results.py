"""The results of `networks.py`: their rows, their summary, their Markdown table and their file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

from processes import SLOWER
from program import TOLERANCE

TUNING_LIMIT_SECONDS = 15
HEADER = (
    f"{'µs an item':<19}{'load':<13}{'mode':<8}{'gpulanes':>9}{'PyTorch':>9}{'x as fast':>10}"
    f"{'baseline':>9}{'x as long':>10}{'error':>9}"
)


def cell(value: float | None, style: str = "") -> str:
    if value is None:
        return "-"
    return format(value, style or (",.0f" if value >= 100 else ".1f" if value >= 10 else ".2f"))


@dataclass
class Row:
    """One network under one load, tuned or untuned. Times are in µs an item."""

    network: str
    load: str
    mode: str
    ours: float | None = None
    error: float | None = None
    baseline: float | None = None
    baseline_error: float | None = None
    peer: float | None = None
    peer_form: str | None = None
    peer_error: float | None = None
    # Why a figure is missing, for each of "gpulanes", "baseline" and "PyTorch".
    failures: dict[str, str] = field(default_factory=dict)

    def name(self) -> str:
        return f"{self.network} {self.load} {self.mode}"

    def is_right(self) -> bool:
        return self.ours is not None and self.error is not None and self.error <= TOLERANCE

    def speedup(self) -> float | None:
        """How many times as fast as PyTorch gpulanes is. Wrong values win nothing."""
        return self.peer / self.ours if self.peer and self.ours and self.is_right() else None

    def slowdown(self) -> float | None:
        return self.ours / self.baseline if self.ours and self.baseline else None

    def loses(self) -> bool:
        return (self.speedup() or 1) < 1

    def is_slower(self) -> bool:
        return (self.slowdown() or 1) > SLOWER

    def __str__(self) -> str:
        notes = ["LOSES"] * self.loses() + ["SLOWER"] * self.is_slower()
        notes += ["WRONG VALUES"] * ((self.error or 0) > TOLERANCE)
        for who, error in [("baseline", self.baseline_error), ("PyTorch", self.peer_error)]:
            if error and error > TOLERANCE:
                notes.append(f"({who} is off by {error:.1e})")
        notes += [f"({who} FAILED: {reason})" for who, reason in self.failures.items()]
        return (
            f"{self.network:<19}{self.load:<13}{self.mode:<8}{cell(self.ours):>9}"
            f"{cell(self.peer):>9}{cell(self.speedup(), '.2f'):>10}{cell(self.baseline):>9}"
            f"{cell(self.slowdown(), '.3f'):>10}{cell(self.error, '.1e'):>9}  {' '.join(notes)}"
        ).rstrip()


@dataclass
class TuningTime:
    """A whole `gpulanes run --tune` from empty caches."""

    network: str
    objective: str
    batch: int
    seconds: float | None = None
    failure: str | None = None

    def name(self) -> str:
        return f"{self.network} {self.objective} batch {self.batch}"

    def is_over(self) -> bool:
        return self.seconds is None or self.seconds > TUNING_LIMIT_SECONDS

    def __str__(self) -> str:
        notes = [f"{self.seconds:.1f} s"] if self.seconds else []
        notes += [f"OVER {TUNING_LIMIT_SECONDS} s"] if self.seconds and self.is_over() else []
        notes += [f"FAILED: {self.failure}"] if self.failure else []
        return f"{self.network:<19}tuning {self.objective}, batch {self.batch}: {'  '.join(notes)}"


@dataclass
class Results:
    # The device, PyTorch's version and the settings that the figures depend on.
    setup: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    tuning: list[TuningTime] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @staticmethod
    def merged(paths: list[Path]) -> Results:
        """Joins saved runs. A later row replaces an earlier one whole, so no ratio spans runs."""
        files = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
        rows = [Row(**row) for file in files for row in file["rows"]]
        tuning = [TuningTime(**each) for file in files for each in file["tuning"]]
        setups = [file["setup"] for file in files]
        setup = {
            key: " and ".join(sorted({each[key] for each in setups if key in each}))
            for key in dict.fromkeys(key for each in setups for key in each)
        }
        return Results(
            setup,
            list({row.name(): row for row in rows}.values()),
            list({each.name(): each for each in tuning}.values()),
        )

    def has_failures(self) -> bool:
        """Whether gpulanes itself failed or gave wrong values. A slow row is no failure."""
        return not all(row.is_right() for row in self.rows) or any(t.failure for t in self.tuning)

    def distinct(self, attribute: str) -> list[str]:
        return list(dict.fromkeys(getattr(row, attribute) for row in self.rows))

    def best(self, network: str, load: str) -> Row | None:
        """The mode that does best against PyTorch."""
        rows = [r for r in self.rows if (r.network, r.load) == (network, load) and r.speedup()]
        return max(rows, key=lambda row: row.speedup() or 0, default=None)

    def summary(self) -> Iterator[str]:
        yield "; ".join(f"{key}: {value}" for key, value in self.setup.items())
        modes = self.distinct("mode")
        for load in self.distinct("load"):
            groups = {m: [r for r in self.rows if (r.load, r.mode) == (load, m)] for m in modes}
            for mode, rows in groups.items():
                yield from against_peer(f"{load}, {mode}", rows)
                yield from against_baseline(f"{load}, {mode}", rows)
            if len(modes) > 1:
                best = [self.best(network, load) for network in self.distinct("network")]
                yield from against_peer(f"{load}, the better mode", [row for row in best if row])
        if self.tuning:
            longest = max(self.tuning, key=lambda each: each.seconds or 0)
            over = ", ".join(each.name() for each in self.tuning if each.is_over()) or "none"
            yield (
                f"tuning: the longest took {cell(longest.seconds, '.1f')} s ({longest.name()}); "
                f"unfinished or over {TUNING_LIMIT_SECONDS} s: {over}"
            )
        if self.rows:
            worst = max(row.error or 0 for row in self.rows)
            bad = ", ".join(row.name() for row in self.rows if not row.is_right()) or "none"
            yield f"values: off by at most {worst:.1e} of {TOLERANCE:.0e}; wrong or missing: {bad}"
        for who in ("PyTorch", "baseline"):
            if missing := [row.name() for row in self.rows if who in row.failures]:
                yield f"no figure from {who}: {', '.join(missing)}"

    def markdown(self) -> Iterator[str]:
        """Ratios are those of the better mode, and losses are bold."""
        loads, modes = self.distinct("load"), self.distinct("mode")
        rows = {(row.network, row.load, row.mode): row for row in self.rows}
        titles = [it for load in loads for it in (f"{load}: PyTorch", *modes, "times as fast")]
        yield f"| µs an item | {' | '.join(titles)} |"
        yield "|---" * (1 + len(titles)) + "|"
        for network in self.distinct("network"):
            cells = []
            for load in loads:
                best = self.best(network, load)
                found = [rows.get((network, load, mode)) for mode in modes]
                ratio = cell(best.speedup() if best else None, ".2f")
                cells += [cell(best.peer if best else None)]
                cells += [cell(row.ours if row and row.is_right() else None) for row in found]
                cells += [f"**{ratio}**" if best and best.loses() else ratio]
            yield f"| {network} | {' | '.join(cells)} |"

    def print_summary(self) -> None:
        print("", *self.summary(), sep="\n")
        if any(row.peer for row in self.rows):
            print("", *self.markdown(), sep="\n")


def against_peer(title: str, rows: list[Row]) -> Iterator[str]:
    if ratios := [ratio for row in rows if (ratio := row.speedup())]:
        losses = [row.network for row in rows if row.loses()]
        yield (
            f"{title}, against PyTorch: wins {len(ratios) - len(losses)}, loses {len(losses)}, "
            f"geometric mean {geometric_mean(ratios):.2f} times as fast"
            + (f"; loses {', '.join(losses)}" if losses else "")
        )


def against_baseline(title: str, rows: list[Row]) -> Iterator[str]:
    if ratios := [ratio for row in rows if (ratio := row.slowdown())]:
        slower = ", ".join(f"{r.network} {r.slowdown():.2f}" for r in rows if r.is_slower())
        yield (
            f"{title}, against the baseline: {len(ratios)} compared, geometric mean "
            f"{geometric_mean(ratios):.3f} times as long; over {SLOWER - 1:.0%} slower: "
            + (slower or "none")
        )
