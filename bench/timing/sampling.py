"""The sampling budget and the group-sequential stopping rule.

Each interim analysis spends `_INTERIM_ALPHA`, and the final analysis at the end of the budget spends `_FINAL_ALPHA`.
The analyses share most of their samples, so their errors are correlated. In simulations, the overall false positive
rate is below 5%.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.modeling.optimization import CompilationStats
from bench.storage.records import ReplicateTiming
from bench.storage.status import OK, Status
from bench.timing.timer import BlockTiming, ReplicateResult, TargetGroup, rotate_left

MIN_REPLICATES = 4
MAX_REPLICATES = 40
INTERIM_REPLICATE_COUNTS = (4, 6, 9, 13, 19, 28)  # The replicate counts at which an interim analysis runs.
_INTERIM_ALPHA = 0.007
_FINAL_ALPHA = 0.022

GroupFilter = Callable[[list[TargetGroup]], list[TargetGroup]]  # Returns the groups that need more replicates.


def compute_confidence_level(is_final: bool, comparison_count: int = 1) -> float:
    """Return the confidence level of one analysis, with a Bonferroni correction for `comparison_count` comparisons."""
    return 1 - (_FINAL_ALPHA if is_final else _INTERIM_ALPHA) / comparison_count


@dataclass
class TimingSeries:
    """The accumulated measurements and status of one target."""

    status: Status = OK
    replicates: list[ReplicateTiming] = field(default_factory=list)  # One entry per replicate.
    blocks: list[BlockTiming] = field(default_factory=list)
    elapsed_seconds: float = 0.0  # Time counted against the sampling budget.
    confidence: float = 0.95  # The confidence level that the stopping rule assigns to the interval.
    is_checked: bool = False
    check_result: Any = None  # The return value of the target's `check`.
    # The compilation stats of the first replicate. Later replicates hit a warm compile cache.
    compilation: CompilationStats | None = None


@dataclass(frozen=True)
class SamplingBudget:
    """The timing budget per target, in seconds. Building, compiling and checking are not counted."""

    total_seconds: float
    replicate_seconds: float
    max_replicates: int | None = None  # The maximum replicate count; None uses MAX_REPLICATES.
    num_comparisons: int = 1  # The number of comparisons that share the error rate (Bonferroni correction).


def sample_replicates(
    groups: Sequence[TargetGroup],
    series: Mapping[str, TimingSeries],
    run_replicate: Callable[[Sequence[TargetGroup]], dict[str, ReplicateResult]],
    budget: SamplingBudget,
    select_inconclusive: GroupFilter,
) -> None:
    """Append replicates to `series` until `select_inconclusive` returns no group or `budget` is exhausted.

    For each target, `run_replicate` must either return a result or set a failure status on its series.
    """
    replicate_count = 0
    while groups := _drop_failed_targets(groups, series):
        # Rotate the order so that no target is always built first or timed first.
        rotated_groups = [rotate_left(group, replicate_count) for group in rotate_left(groups, replicate_count)]
        for name, result in run_replicate(rotated_groups).items():
            series[name].replicates.append(result.timing)
            series[name].blocks += result.blocks
            series[name].elapsed_seconds += result.elapsed_seconds
        replicate_count += 1
        groups = _drop_failed_targets(groups, series)
        sampled_series = [series[name] for group in groups for name in group]
        is_budget_exhausted = sum(
            target_series.elapsed_seconds for target_series in sampled_series
        ) >= budget.total_seconds * len(sampled_series)
        is_final = replicate_count >= (budget.max_replicates or MAX_REPLICATES) or (
            is_budget_exhausted and replicate_count >= MIN_REPLICATES
        )
        for target_series in sampled_series:
            target_series.confidence = compute_confidence_level(is_final, budget.num_comparisons)
        if is_final:
            return
        if replicate_count in INTERIM_REPLICATE_COUNTS:
            groups = select_inconclusive(groups)


def _drop_failed_targets(groups: Sequence[TargetGroup], series: Mapping[str, TimingSeries]) -> list[TargetGroup]:
    filtered_groups = ([name for name in group if series[name].status.ok] for group in groups)
    return [group for group in filtered_groups if group]
