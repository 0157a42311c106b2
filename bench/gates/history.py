"""The `history` command: timing a range of commits, and writing its page and table."""

import itertools
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bench.analysis.columns import HISTORY_COLUMNS
from bench.analysis.frames import FlatTable
from bench.analysis.labels import serialize_overrides
from bench.analysis.stats import Interval
from bench.analysis.throughput import Timing
from bench.errors import BadInputError
from bench.gates.changes import Change, classify_speedup
from bench.gates.check import RegressionThreshold, compare_model_stats, compare_timings
from bench.gates.git import Commit, Repository
from bench.gates.versions import (
    ModelVersion,
    VersionTiming,
    inspect_versions,
    resolve_variant_in_checkout,
    time_versions,
)
from bench.progress import ProgressReporter
from bench.reporting.formatting import make_number_cell, make_speedup_cell, pluralize
from bench.reporting.overview import Section, Summary
from bench.runner.plan import VariantPlan
from bench.storage.figures import Chart, Row, Table
from bench.storage.run_directory import HISTORY_CSV_FILE, HISTORY_REPORT_FILE, write_atomically
from bench.timing.sampling import SamplingBudget

_MAX_SUMMARY_BENCHMARKS = 8

MAX_COMMITS = 500
# The number of commits timed together, in addition to the base commit and the last commit of the previous batch.
_COMMITS_PER_BATCH = 6
_HISTORY_REPLICATE_SECONDS = 0.4  # The sampling time in one replicate, per commit and benchmark.
# Sampling stops once each speedup's confidence interval has a half-width of at most this fraction of the speedup.
_MAX_RELATIVE_HALF_WIDTH = 0.015


class CommitTiming(NamedTuple):
    commit: Commit
    timing: Timing
    speedup_vs_base: Interval | None
    speedup_vs_previous: Interval | None


class ChangePoint(NamedTuple):
    commit: Commit
    change: Change


@dataclass
class History:
    """The result of `bench.history`.

    Attributes:
        threshold: The change in time or size that is reported, as a fraction.
        commits: The commits, oldest first, each with an `id` and a `subject`. The first is the base commit.
        points: One named tuple `(commit, timing, speedup_vs_base, speedup_vs_previous)` per commit and benchmark.
        moves: The change points, oldest first: one named tuple `(commit, change)` per significant `Change` from the
            previous commit.
        problems: An error message for each model that failed at a commit.
        report: The path of history.html.
    """

    threshold: float
    commits: list[Commit]
    points: list[CommitTiming] = field(default_factory=list)
    moves: list[ChangePoint] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    report: Path | None = None

    def add_change_points(self, commit: Commit, changes: list[Change]) -> None:
        """Add the regressions and improvements of a commit to `moves`.

        Args:
            commit: An element of `commits`.
            changes: The changes from the previous commit to `commit`.
        """
        significant_changes = [
            change for change in changes if change.verdict.is_regression or change.verdict.is_improvement
        ]
        self.moves += [ChangePoint(commit, change) for change in significant_changes]
        self.moves.sort(key=lambda change_point: self.commits.index(change_point.commit))

    @property
    def latest_speedups(self) -> dict[str, Interval]:
        """The throughput ratio of the last timed commit to the base commit, for each benchmark."""
        later_points = [point for point in self.points if point.commit != self.commits[0]]
        return {point.timing.title: point.speedup_vs_base for point in later_points if point.speedup_vs_base}

    @property
    def regressed(self) -> bool:
        """Whether any commit regressed, or the last commit is slower than the base commit."""
        has_cumulative_regression = any(
            classify_speedup(speedup, self.threshold).is_regression for speedup in self.latest_speedups.values()
        )
        return has_cumulative_regression or any(
            change_point.change.verdict.is_regression for change_point in self.moves
        )

    @property
    def findings(self) -> list[str]:
        """The sentences of the report's summary."""
        base_id = self.commits[0].id
        speedup_lines = [
            f"{name} ends at {speedup.value:.3f}x the throughput of {base_id} "
            f"({speedup.low:.3f} to {speedup.high:.3f})."
            for name, speedup in list(self.latest_speedups.items())[:_MAX_SUMMARY_BENCHMARKS]
        ]
        changed_ids = ", ".join(dict.fromkeys(change_point.commit.id for change_point in self.moves))
        headline = (
            f"Speed or size changed at {changed_ids}."
            if changed_ids
            else "No single commit changed speed or size beyond the noise."
        )
        return [f"Timed {pluralize(len(self.commits) - 1, 'commit')} after {base_id}. {headline}", *speedup_lines]

    @property
    def change_points_table(self) -> Table:
        """The report's table of `moves`."""
        rows = [{"Commit": commit.id, "Subject": commit.subject, **change.row} for commit, change in self.moves]
        return Table.from_rows("What changed", rows, "Each commit is compared with the previous commit.")

    @property
    def chart(self) -> Chart:
        """The report's chart of throughput by commit."""
        chart = Chart(
            "Throughput relative to the first commit", "lines", f"commits after {self.commits[0].id}", percent="y"
        )
        chart.caption = "Each commit's timing was interleaved with the first commit's. Lines are 95% intervals."
        for point in self.points:
            if point.speedup_vs_base:
                chart.add_point(
                    point.timing.title, self.commits.index(point.commit), point.speedup_vs_base, point.timing.title
                )
        return chart

    @property
    def commits_table(self) -> Table:
        """The report's table of `points`."""
        return Table.from_rows("Every commit", [self._make_report_row(point) for point in self.points])

    def _make_report_row(self, point: CommitTiming) -> Row:
        result = point.timing.benchmark
        row: Row = {"Case": point.timing.title, "Commit": point.commit.id, "Subject": point.commit.subject}
        if not point.timing.ok:
            return row | {"Status": str(result.status)}
        return row | {
            "Speedup vs. first commit": make_speedup_cell(point.speedup_vs_base),
            "Speedup vs. previous commit": make_speedup_cell(point.speedup_vs_previous),
            "Peak memory": make_number_cell(result.peak_memory_bytes and result.peak_memory_bytes / 1e6, " MB"),
        }

    @property
    def table(self) -> FlatTable:
        """The `columns` and `rows` of history.csv. Its `to_dataframe()` method returns a DataFrame."""
        return FlatTable(list(HISTORY_COLUMNS), [_make_csv_row(point) for point in self.points])


def _make_csv_row(point: CommitTiming) -> dict[str, object]:
    timing = point.timing
    row = vars(timing.model_stats) | vars(timing.benchmark)
    row |= {"commit": point.commit.id, "subject": point.commit.subject, "status": str(timing.benchmark.status)}
    row |= {"phase": str(timing.benchmark.phase), "setting": serialize_overrides(timing.overrides)}
    row["samples_per_s"] = timing.samples_per_s.value if timing.ok else None
    for name, speedup in (("speedup", point.speedup_vs_base), ("step", point.speedup_vs_previous)):
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), speedup or (), strict=False))
    return row


def write_history(history: History, output_directory: Path, command: str, hardware: str) -> None:
    from bench.reporting.page import render_template, write_table

    models = ", ".join(dict.fromkeys(point.timing.benchmark.model for point in history.points))
    title = f"{models} from {history.commits[0].id} to {history.commits[-1].id}"
    summary = Summary(title, [hardware], history.findings, history.chart, failures=history.problems)
    sections = [Section("Commits", tables=[history.change_points_table, history.commits_table])]
    write_table(output_directory / HISTORY_CSV_FILE, history.table)
    history.report = output_directory / HISTORY_REPORT_FILE
    write_atomically(history.report, render_template(summary, sections, [command]))


def measure_history(commit_range: str, plan: VariantPlan, threshold: float, progress: ProgressReporter) -> History:
    repository = Repository(Path.cwd())
    base_commit, *later_commits = commits = _resolve_commit_range(repository, commit_range)
    history = History(threshold, commits)
    # Any commit could be a false positive, so the 5% error rate is divided among all comparisons.
    budget = SamplingBudget(
        plan.options.time_budget,
        min(_HISTORY_REPLICATE_SECONDS, plan.options.time_budget),
        num_comparisons=len(later_commits),
    )
    with tempfile.TemporaryDirectory() as temp_directory:

        def inspect_commit(commit: Commit) -> list[ModelVersion]:
            checkout = repository.create_checkout(commit.id, Path(temp_directory, commit.id))
            versions = inspect_versions(
                plan, [resolve_variant_in_checkout(checkout, variant) for variant in plan.variants]
            )
            for version in versions:
                if not version.stats.status.ok:
                    reason = str(version.stats.status).replace(checkout.directory, commit.id)
                    history.problems.append(f"{version.label} at {commit.id}: {reason}")
            return versions

        # For each model, the versions at the base commit and at the last timed commit.
        versions_by_model = [{base_commit: version} for version in inspect_commit(base_commit)]
        if history.problems:
            raise BadInputError(
                f"The first commit of {commit_range} must define every model in --models, because it is the "
                f"comparison base. {history.problems[0]}"
            )
        for start in range(0, len(later_commits), _COMMITS_PER_BATCH):
            batch = later_commits[start : start + _COMMITS_PER_BATCH]
            with progress.track_stage(
                f"Timing commits {start + 1} to {start + len(batch)} of {len(later_commits)}"
            ) as update_progress:
                for commit in batch:
                    for commit_versions, version in zip(versions_by_model, inspect_commit(commit), strict=True):
                        if version.stats.status.ok:
                            commit_versions[commit] = version
                timings_by_model = time_versions(
                    plan,
                    [list(model_versions.values()) for model_versions in versions_by_model],
                    budget,
                    _has_converged,
                    update_progress,
                )
            for commit_versions, benchmarks in zip(versions_by_model, timings_by_model, strict=True):
                _record_commit_batch(history, commit_versions, benchmarks, batch if start else [base_commit, *batch])
            versions_by_model = [
                dict([next(iter(model_versions.items())), next(reversed(model_versions.items()))])
                for model_versions in versions_by_model
            ]
            retained_ids = {commit.id for commit_versions in versions_by_model for commit in commit_versions}
            for directory in Path(temp_directory).iterdir():
                if directory.name not in retained_ids:
                    shutil.rmtree(directory)
    return history


def _resolve_commit_range(repository: Repository, commit_range: str) -> list[Commit]:
    first, separator, last = commit_range.partition("..")
    if not (first and separator) or last.startswith("."):
        raise BadInputError(
            f"The `commits` argument {commit_range!r} is not a commit range. Pass FIRST..LAST, such as v1.0..main."
        )
    commits = repository.list_commits(first, last or "HEAD")
    if len(commits) < 2:
        raise BadInputError(
            f"The commit range {commit_range} contains no commit after {first}; expected at least 1. "
            "Specify the older commit first."
        )
    if len(commits) > MAX_COMMITS:
        raise BadInputError(
            f"The commit range {commit_range} contains {len(commits):,} commits; the limit is {MAX_COMMITS}. "
            "Pass a shorter range."
        )
    return commits


def _has_converged(timings: list[Timing]) -> bool:
    speedups = [after.compute_speedup(before) for before, after in itertools.pairwise(timings)]
    return all(speedup.is_precise(_MAX_RELATIVE_HALF_WIDTH) for speedup in speedups if speedup)


def _record_commit_batch(
    history: History,
    commit_versions: dict[Commit, ModelVersion],
    benchmarks: list[list[VersionTiming]],
    batch: list[Commit],
) -> None:
    regression_threshold = RegressionThreshold(history.threshold)
    commit_changes: list[tuple[Commit, list[Change]]] = [
        (commit, compare_model_stats(old, new, regression_threshold))
        for (_, old), (commit, new) in itertools.pairwise(commit_versions.items())
    ]
    for results in benchmarks:
        base_timing = previous_timing = results[0].timing
        for commit, timing in zip(commit_versions, (result.timing for result in results), strict=True):
            if commit in batch:
                history.points.append(
                    CommitTiming(
                        commit, timing, timing.compute_speedup(base_timing), timing.compute_speedup(previous_timing)
                    )
                )
                commit_changes.append((commit, compare_timings(previous_timing, timing, regression_threshold)))
            previous_timing = timing if timing.ok else previous_timing
    for commit, changes in commit_changes:
        if commit in batch:
            history.add_change_points(commit, changes)
