"""Verdicts on the differences between a base and a new version. Every ratio is the new value over the base value."""

import re
import statistics
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from bench.analysis.labels import format_model_label
from bench.analysis.scores import (
    TrialGroup,
    compute_score_difference,
    group_trials,
    has_same_test_set,
    is_significantly_better,
)
from bench.analysis.stats import Interval
from bench.analysis.throughput import Timing, collect_timings, compute_speedup_between_runs
from bench.errors import BadInputError, format_truncated_list
from bench.reporting.formatting import format_number, format_score
from bench.storage.figures import Table
from bench.storage.records import ReplicateTiming, Results

SPEED = "speed"
MEMORY = "peak memory"
PARAMETERS = "parameters"
FLOPS = "FLOPs"
GRAPH_BREAKS = "graph breaks"

_MISSING_REASON = "missing from the new run"
_MACHINE_DRIFT_HINT = (
    "Machine speed may differ between runs: `python -m bench check --base COMMIT` interleaves both versions."
)


class Verdict(StrEnum):
    SLOWER = "slower"
    LARGER = "larger"
    WORSE = "worse"
    BROKEN = "broken"
    FASTER = "faster"
    SMALLER = "smaller"
    BETTER = "better"
    SAME = "same"
    NOT_SLOWER = "not slower"
    INCONCLUSIVE = "inconclusive"
    MISSING = "missing"
    NOT_JUDGED = "not judged"

    @property
    def is_regression(self) -> bool:
        return self in (Verdict.SLOWER, Verdict.LARGER, Verdict.WORSE, Verdict.BROKEN)

    @property
    def is_improvement(self) -> bool:
        return self in (Verdict.FASTER, Verdict.SMALLER, Verdict.BETTER)

    @property
    def was_compared(self) -> bool:
        return self not in (Verdict.MISSING, Verdict.NOT_JUDGED)

    @property
    def is_conclusive(self) -> bool:
        return self.was_compared and self is not Verdict.INCONCLUSIVE


@dataclass(frozen=True)
class Change:
    """The difference between the base and the new version in one measure.

    Attributes:
        name: The benchmark or the model that was compared.
        measure: "speed", "peak memory", "parameters", "FLOPs", "graph breaks" or the name of a metric.
        verdict: The verdict, a string enum such as "slower", "same" or "inconclusive".
        text: The formatted change, or the reason that no comparison was possible.
        interval: A named tuple `(value, low, high)`: for speed, the throughput ratio new / base; for a metric, the
            difference new - base; otherwise None.
        base: The formatted value of the base version.
        new: The formatted value of the new version.
        where: The layers that the change is attributed to.
        step_seconds: The step time of the new version in each block.
    """

    name: str
    measure: str
    verdict: Verdict
    text: str
    interval: Interval | None = None
    base: str = ""
    new: str = ""
    where: str = ""
    step_seconds: tuple[float, ...] = field(default=(), repr=False)

    @property
    def row(self) -> dict[str, str]:
        """The cells of this change in the comparison table, by column name."""
        return {
            "Case": self.name,
            "Measure": self.measure,
            "Base": self.base,
            "New": self.new,
            "Change (95% interval)": self.text,
            "Verdict": self.verdict,
            "Where": self.where,
        }

    @property
    def evidence(self) -> str:
        """Both values, the change and the layers that it is attributed to, as one line of text."""
        values = f"{self.base} to {self.new}, " if self.base else ""
        attribution = f"; in {self.where}" if self.where else ""
        return f"{values}{self.text}{attribution}"

    def __str__(self) -> str:
        return f"{self.name}, {self.measure} {self.verdict}: {self.evidence}"


@dataclass
class Comparison:
    """The result of `bench.compare` or `bench.check`.

    Attributes:
        threshold: The increase in time or size that counts as a regression, as a fraction.
        changes: One `Change` per compared measure of each benchmark or model.
        remedy: The hint that is shown when a speed verdict is inconclusive.
    """

    threshold: float
    changes: list[Change] = field(default_factory=list)
    remedy: str = ""

    @property
    def regressed(self) -> bool:
        """Whether any verdict is "slower", "larger", "worse" or "broken"."""
        return any(change.verdict.is_regression for change in self.changes)

    def exit_status(self, strict: bool = False) -> int:
        """Return the exit status of the command line for this comparison.

        Args:
            strict: Whether a result that is inconclusive or was not compared also counts as a failure.

        Returns:
            1 for a regression or such a failure, and otherwise 0.
        """
        is_conclusive = all(change.verdict.is_conclusive for change in self.changes)
        return 1 if self.regressed or (strict and not is_conclusive) else 0

    @property
    def headline(self) -> str:
        """The overall outcome, with the count of each verdict."""
        counts = Counter(change.verdict for change in self.changes)
        verdict_summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        outcome = "No regression found"
        if self.regressed:
            outcome = "Regression"
        elif not all(verdict.is_conclusive for verdict in counts):
            outcome = "Cannot tell whether there is a regression"
        return " ".join([f"{outcome} at a threshold of {100 * self.threshold:g}%: {verdict_summary}.", *self._hints])

    @property
    def legend(self) -> str:
        """An explanation of the speed ratios, or an empty string if there are none."""
        has_speeds = any(change.measure == SPEED and change.interval for change in self.changes)
        return (
            "Each ratio is new over base, so a speed below 1x is slower. Its 95% interval is in brackets."
            if has_speeds
            else ""
        )

    @property
    def _hints(self) -> list[str]:
        unresolved = [change for change in self.changes if change.verdict in (Verdict.INCONCLUSIVE, Verdict.NOT_JUDGED)]
        hints = [self.remedy] if self.remedy and any(change.measure == SPEED for change in unresolved) else []
        if any(change.measure != SPEED and change.verdict is Verdict.INCONCLUSIVE for change in unresolved):
            hints.append("Comparing the scores requires more seeds or more test samples.")
        return hints

    def markdown(self) -> str:
        """Format the comparison for a pull request comment.

        Returns:
            The headline and a Markdown table of the changes, with regressions first.
        """
        rows = []
        for change in sorted(self.changes, key=lambda change: not change.verdict.is_regression):
            row = {name: _escape_markdown(text) for name, text in change.row.items()}
            rows.append(row | {"Verdict": f"**{change.verdict}**"} if change.verdict.is_regression else row)
        table = Table.from_rows("", rows)
        lines = [table.columns, ["---"] * len(table.columns), *([cell.text for cell in row] for row in table.rows)]
        return "\n".join([f"**{self.headline}**", "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~@$])", r"\\\1", " ".join(text.split()))


def classify_speedup(speedup: Interval, threshold: float, limit: float = 1.0) -> Verdict:
    """Return the verdict for the confidence interval `speedup`.

    The verdict is SLOWER only if the entire interval implies a step time ratio above `limit * (1 + threshold)`.
    """
    min_speedup = 1 / (limit * (1 + threshold))
    if speedup.high < min_speedup:
        return Verdict.SLOWER
    if speedup.low < min_speedup:
        return Verdict.INCONCLUSIVE
    if speedup.low > 1 + threshold:
        return Verdict.FASTER
    return Verdict.SAME if limit == 1 and speedup.high <= 1 + threshold else Verdict.NOT_SLOWER


def make_speed_change(
    name: str,
    speedup: Interval,
    verdict: Verdict,
    old: list[ReplicateTiming],
    new: list[ReplicateTiming],
    batch_size: int | None = None,
) -> Change:
    def format_throughput(replicates: list[ReplicateTiming]) -> str:
        calls_per_second = 1 / statistics.geometric_mean(replicate.step_seconds for replicate in replicates)
        return (
            f"{format_number(calls_per_second * batch_size, 4)} samples/s"
            if batch_size
            else f"{format_number(calls_per_second, 4)} calls/s"
        )

    text = f"{speedup.value:.3f}x ({speedup.low:.3f} to {speedup.high:.3f})"
    step_seconds = tuple(seconds for replicate in new for seconds in replicate.blocks)
    return Change(
        name, SPEED, verdict, text, speedup, format_throughput(old), format_throughput(new), step_seconds=step_seconds
    )


def compare_speed_and_memory(
    old: Timing, new: Timing, speedup: Interval, threshold: float, limit: float = 1.0
) -> list[Change]:
    """Return the speed and peak memory changes of a benchmark that both versions completed."""
    verdict = classify_speedup(speedup, threshold, limit)
    changes = [
        make_speed_change(
            new.title, speedup, verdict, old.benchmark.rounds, new.benchmark.rounds, new.benchmark.batch_size
        )
    ]
    if old.benchmark.peak_memory_bytes and new.benchmark.peak_memory_bytes:
        peak_bytes = (old.benchmark.peak_memory_bytes, new.benchmark.peak_memory_bytes)
        changes.append(compare_counts(new.title, MEMORY, *peak_bytes, threshold, limit))
    return changes


def compare_counts(name: str, measure: str, old: int, new: int, threshold: float, limit: float = 1.0) -> Change:
    """Compare exact counts, such as parameters or bytes, which have no sampling error."""
    max_ratio = max(limit, 1) * (1 + threshold)
    verdict = Verdict.SAME
    if new > max_ratio * old:
        verdict = Verdict.LARGER
    elif max_ratio * new < old:
        verdict = Verdict.SMALLER
    text = f"{new / old:.3f}x" if old else f"{new:+,}"
    base_text, new_text = (
        f"{format_number(amount / 1e6, 4)} MB" if measure == MEMORY else f"{amount:,}" for amount in (old, new)
    )
    return Change(name, measure, verdict, text, base=base_text, new=new_text)


def compare_graph_breaks(name: str, old: int, new: int | None) -> Change:
    if new is None:
        reason = f"torch.compile can no longer trace the model; the base's graph break count is {old}"
        return Change(name, GRAPH_BREAKS, Verdict.WORSE, reason)
    verdict = Verdict.SAME
    if new != old:
        verdict = Verdict.WORSE if new > old else Verdict.BETTER
    return Change(name, GRAPH_BREAKS, verdict, f"{new - old:+}", base=str(old), new=str(new))


def compare_scores(name: str, old: TrialGroup, new: TrialGroup, threshold: float) -> Change:
    """Compare the test metric of `old` and `new`.

    The verdict is SAME only if the interval also excludes a degradation by the fraction `threshold` of the base value.
    """
    metric = old.metric
    if any(record.status.is_failure for record in new.records) and len(new.records_by_seed) < len(old.records_by_seed):
        return Change(name, metric.name, Verdict.BROKEN, str(new.status))
    if not (old.trials and new.trials):
        return Change(name, metric.name, Verdict.NOT_JUDGED, str(new.status if old.trials else old.status))
    if not has_same_test_set(old, new):
        reason = (
            f"the test samples or the metric differ: expected {_describe_test_set(old)}; got {_describe_test_set(new)}"
        )
        return Change(name, metric.name, Verdict.NOT_JUDGED, reason)
    delta = compute_score_difference(old, new)
    if metric.is_percentage:
        text = f"{100 * delta.value:+.2f} points ({100 * delta.low:+.2f} to {100 * delta.high:+.2f})"
    else:
        text = f"{delta.value:+.4g} ({delta.low:+.4g} to {delta.high:+.4g})"
    max_degradation = -delta.low if metric.higher_is_better else delta.high
    verdict = Verdict.SAME if max_degradation <= threshold * abs(old.score.value) else Verdict.INCONCLUSIVE
    if is_significantly_better(old, new):
        verdict = Verdict.WORSE
    elif is_significantly_better(new, old):
        verdict = Verdict.BETTER
    base_text, new_text = (format_score(group.score.value, metric) for group in (old, new))
    return Change(name, metric.name, verdict, text, delta, base_text, new_text)


def _describe_test_set(group: TrialGroup) -> str:
    info = group.data
    return f"{info.metric.name} on {info.counts.get('test')} samples (folds={info.folds}, digest={info.fingerprint})"


def compare_results(base: Results, new: Results, threshold: float) -> Comparison:
    new_timings = {timing.name: timing for timing in collect_timings(new)}
    changes = []
    for old in collect_timings(base):
        if old.ok:
            changes += _compare_stored_timings(old, new_timings.get(old.name), threshold)
    changes += compare_run_scores(base, new, threshold)
    if all(change.verdict is Verdict.MISSING for change in changes):
        base_names = format_truncated_list([change.name for change in changes], 3) or "none"
        new_names = [timing.title for timing in new_timings.values()] + list(_get_trial_groups_by_name(new))
        raise BadInputError(
            "BASE and NEW have no measured benchmark or model in common, so nothing can be compared; expected at "
            f"least one. BASE has {base_names}; NEW has {format_truncated_list(new_names, 3) or 'none'}."
        )
    return Comparison(threshold, changes, _MACHINE_DRIFT_HINT)


def compare_run_scores(base: Results, new: Results, threshold: float) -> list[Change]:
    new_groups = _get_trial_groups_by_name(new)
    changes = []
    for name, old in _get_trial_groups_by_name(base).items():
        if name in new_groups:
            changes.append(compare_scores(_format_group_title(new_groups[name]), old, new_groups[name], threshold))
        elif old.trials:
            changes.append(Change(_format_group_title(old), old.metric.name, Verdict.MISSING, _MISSING_REASON))
    return changes


def _get_trial_groups_by_name(results: Results) -> dict[str, TrialGroup]:
    neural_groups = [group for group in group_trials(results) if group.is_network]
    return {
        f"{format_model_label(group.model, group.overrides, '')} on {group.data.name}": group for group in neural_groups
    }


def _format_group_title(group: TrialGroup) -> str:
    return f"{group.label} on {group.data.name}"


def _compare_stored_timings(old: Timing, new: Timing | None, threshold: float) -> list[Change]:
    if new is None:
        return [Change(old.title, SPEED, Verdict.MISSING, _MISSING_REASON)]
    if new.benchmark.status.is_failure:
        return [Change(old.title, SPEED, Verdict.BROKEN, str(new.benchmark.status))]
    if reason := _find_incomparable_reason(old, new):
        return [Change(old.title, SPEED, Verdict.NOT_JUDGED, reason)]
    changes = compare_speed_and_memory(old, new, compute_speedup_between_runs(old, new), threshold)
    if old.benchmark.graph_breaks is not None and new.benchmark.graph_breaks is not None:
        changes.append(compare_graph_breaks(old.title, old.benchmark.graph_breaks, new.benchmark.graph_breaks))
    return changes


def _find_incomparable_reason(old: Timing, new: Timing) -> str:
    if new.benchmark.hardware != old.benchmark.hardware:
        return f"different hardware: expected {old.benchmark.hardware}; got {new.benchmark.hardware}"
    if not new.ok:
        return str(new.benchmark.status)
    old_shape, new_shape = old.model_stats.input_shape, new.model_stats.input_shape
    return f"the inputs differ in shape: expected {old_shape}; got {new_shape}" if new_shape != old_shape else ""
