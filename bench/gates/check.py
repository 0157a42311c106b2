"""Comparing model versions and attributing a change to layers, for `check` and the pytest fixture."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

from bench.analysis.throughput import Timing
from bench.config.specs import Stage
from bench.errors import BadInputError
from bench.gates.changes import (
    FLOPS,
    MEMORY,
    PARAMETERS,
    SPEED,
    Change,
    Comparison,
    Verdict,
    classify_speedup,
    compare_counts,
    compare_graph_breaks,
    compare_run_scores,
    compare_speed_and_memory,
)
from bench.gates.git import Repository
from bench.gates.versions import (
    ModelVersion,
    VersionTiming,
    inspect_versions,
    resolve_variant_in_checkout,
    time_versions,
)
from bench.progress import ProgressReporter
from bench.reporting.formatting import format_count, format_number
from bench.runner.plan import PlanBuilder, VariantPlan
from bench.storage.records import LayerCost, Results
from bench.timing.engine import ProgressUpdater
from bench.timing.layer_profiler import profile_interleaved
from bench.timing.sampling import SamplingBudget, TimingSeries
from bench.timing.timer import BlockTiming

_MAX_REPORTED_LAYERS = 3
# A layer is reported only if its cost increase is at least this fraction of the largest increase of any layer.
_MIN_INCREASE_FRACTION = 0.25
_LAYER_COST_GETTERS: dict[str, Callable[[LayerCost], int]] = {
    MEMORY: lambda layer: layer.memory_bytes,
    PARAMETERS: lambda layer: layer.params,
    FLOPS: lambda layer: layer.flops,
}
ATTRIBUTABLE_MEASURES = (SPEED, *_LAYER_COST_GETTERS)

_GATE_REPLICATE_SECONDS = 0.35  # The sampling time in one replicate, per version of each benchmark.

_NOISY_TIMING_HINT = "The timings were too noisy: increase --time-budget."


def describe_regressed_layers(measure: str, old: TimingSeries, new: TimingSeries) -> str:
    """Describe the layers with the largest increase in `measure`, from the interleaved profiles `old` and `new`."""
    if not (old.status.ok and new.status.ok):
        return ""
    label_maps = _match_layers(old.check_result, new.check_result)
    if measure == SPEED:
        return _format_largest_increases(
            _compute_layer_time_deltas(old, new, *label_maps), lambda seconds: f"{format_number(1000 * seconds, 2)} ms"
        )
    differences: dict[str, float] = defaultdict(float)
    for sign, series, labels in zip((-1, 1), (old, new), label_maps, strict=True):
        for layer in series.check_result:
            differences[labels[layer.name]] += sign * _LAYER_COST_GETTERS[measure](layer)
    return _format_largest_increases(
        differences, lambda amount: format_count(amount) + ("B" if measure == MEMORY else "")
    )


def _match_layers(old: list[LayerCost], new: list[LayerCost]) -> tuple[dict[str, str], dict[str, str]]:
    """Return a label for each layer name in `old` and in `new`. Corresponding layers have the same label.

    Inserting a layer into a Sequential renumbers the later layers, so layers are aligned by type, parameter count and
    output shape.
    """
    new_labels = {layer.name: f"{layer.name or 'the model'} ({layer.type})" for layer in new}
    old_labels = {layer.name: f"{layer.name or 'the model'} ({layer.type}, removed)" for layer in old}
    old_signatures, new_signatures = (
        [(layer.type, layer.params, tuple(layer.output_shape)) for layer in layers] for layers in (old, new)
    )
    for _, start, end, new_start, new_end in SequenceMatcher(
        None, old_signatures, new_signatures, autojunk=False
    ).get_opcodes():
        # Equal lengths: the layers are unchanged or were replaced one-to-one.
        if end - start == new_end - new_start:
            successors = {
                old_layer.name: new_layer.name
                for old_layer, new_layer in zip(old[start:end], new[new_start:new_end], strict=True)
            }
        else:
            new_names = {layer.name for layer in new[new_start:new_end]}
            successors = {layer.name: layer.name for layer in old[start:end] if layer.name in new_names}
        old_labels |= {name: new_labels[successor] for name, successor in successors.items()}
    return old_labels, new_labels


def _compute_layer_time_deltas(
    old: TimingSeries, new: TimingSeries, old_labels: Mapping[str, str], new_labels: Mapping[str, str]
) -> dict[str, float]:
    """Return the time difference (`new` - `old`) per layer label, as the median over paired blocks."""
    block_pairs = [
        (_aggregate_seconds_by_label(before, old_labels), _aggregate_seconds_by_label(after, new_labels))
        for before, after in zip(old.blocks, new.blocks, strict=False)
    ]
    labels = block_pairs[0][0] | block_pairs[0][1]
    return {label: statistics.median(after[label] - before[label] for before, after in block_pairs) for label in labels}


def _aggregate_seconds_by_label(block: BlockTiming, labels: Mapping[str, str]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for (layer, stage), elapsed in block.layer_seconds.items():
        default_label = f"the {stage}" if stage in (Stage.DATA, Stage.OPTIMIZER) else "the loss"
        seconds[labels.get(layer, default_label)] += elapsed
    return seconds


def _format_largest_increases(increases: Mapping[str, float], format_value: Callable[[float], str]) -> str:
    ranked_labels = sorted(increases, key=increases.__getitem__, reverse=True)[:_MAX_REPORTED_LAYERS]
    reported_labels = [
        label
        for label in ranked_labels
        if increases[label] > 0 and increases[label] >= _MIN_INCREASE_FRACTION * increases[ranked_labels[0]]
    ]
    return ", ".join(f"{label} +{format_value(increases[label])}" for label in reported_labels)


@dataclass(frozen=True)
class RegressionThreshold:
    """The maximum allowed step time ratio new / base, which is `limit * (1 + threshold)`."""

    threshold: float
    limit: float = 1.0

    def make_sampling_budget(self, budget_seconds: float) -> SamplingBudget:
        return SamplingBudget(budget_seconds, replicate_seconds=min(_GATE_REPLICATE_SECONDS, budget_seconds))

    def is_conclusive(self, timings: list[Timing]) -> bool:
        speedup = timings[-1].compute_speedup(timings[0]) if len(timings) > 1 else None
        return speedup is None or classify_speedup(speedup, self.threshold, self.limit).is_conclusive


def compare_versions(
    plan: VariantPlan,
    pairs: Sequence[tuple[ModelVersion, ModelVersion]],
    regression_threshold: RegressionThreshold,
    update_progress: ProgressUpdater,
) -> list[Change]:
    """Return the changes for each (base, new) pair in `pairs`, for the measures in `plan.options.measure`."""
    changes = [change for old, new in pairs if (change := check_version_status(old, new))]
    valid_pairs = [(old, new) for old, new in pairs if old.stats.status.ok and new.stats.status.ok]
    timings_by_pair: list[list[list[VersionTiming]]] = [[] for _ in valid_pairs]
    if "speed" in plan.options.measure:
        timings_by_pair = time_versions(
            plan,
            valid_pairs,
            regression_threshold.make_sampling_budget(plan.options.time_budget),
            regression_threshold.is_conclusive,
            update_progress,
        )
    for (old, new), benchmarks in zip(valid_pairs, timings_by_pair, strict=True):
        # Layer sizes are the same in every benchmark, so size changes are attributed with the last one's profile.
        stats_changes = compare_model_stats(old, new, regression_threshold) if "size" in plan.options.measure else []
        changes_by_benchmark = [
            compare_timings(before.timing, after.timing, regression_threshold) for before, after in benchmarks
        ] or [[]]
        changes_by_benchmark[-1] = [*changes_by_benchmark[-1], *stats_changes]
        for benchmark_index, benchmark_changes in enumerate(changes_by_benchmark):
            changes += _add_layer_attribution(benchmark_changes, plan, (old, new), benchmark_index, update_progress)
    return changes


def check_version_status(old: ModelVersion, new: ModelVersion) -> Change | None:
    if not old.stats.status.ok:
        return Change(new.label, SPEED, Verdict.NOT_JUDGED, f"the base: {old.stats.status}")
    return None if new.stats.status.ok else Change(new.label, SPEED, Verdict.BROKEN, str(new.stats.status))


def compare_model_stats(
    old: ModelVersion, new: ModelVersion, regression_threshold: RegressionThreshold
) -> list[Change]:
    counts = {PARAMETERS: (old.stats.params, new.stats.params), FLOPS: (old.stats.flops, new.stats.flops)}
    changes = [
        compare_counts(
            new.label, measure, before or 0, after or 0, regression_threshold.threshold, regression_threshold.limit
        )
        for measure, (before, after) in counts.items()
    ]
    for phase, before in old.graph_breaks.items():
        # None means that the base version cannot be traced, so no regression is possible.
        if before is not None:
            changes.append(compare_graph_breaks(f"{new.label} {phase}", before, new.graph_breaks[phase]))
    return changes


def compare_timings(old: Timing, new: Timing, regression_threshold: RegressionThreshold) -> list[Change]:
    if not old.ok:
        reason = (
            str(old.benchmark.status)
            if new.benchmark.status == old.benchmark.status
            else f"the base: {old.benchmark.status}"
        )
        return [Change(new.title, SPEED, Verdict.NOT_JUDGED, reason)]
    if not new.ok:
        return [Change(new.title, SPEED, Verdict.BROKEN, str(new.benchmark.status))]
    if (speedup := new.compute_speedup(old)) is None:
        return [Change(new.title, SPEED, Verdict.NOT_JUDGED, "the two versions do not fit in memory together")]
    return compare_speed_and_memory(old, new, speedup, regression_threshold.threshold, regression_threshold.limit)


def _add_layer_attribution(
    changes: list[Change],
    plan: VariantPlan,
    pair: tuple[ModelVersion, ModelVersion],
    benchmark_index: int,
    update_progress: ProgressUpdater,
) -> list[Change]:
    """Return `changes` with each regression attributed to layers, by profiling the benchmark at `benchmark_index`."""

    def is_attributable(change: Change) -> bool:
        return change.verdict in (Verdict.SLOWER, Verdict.LARGER) and change.measure in ATTRIBUTABLE_MEASURES

    if not any(map(is_attributable, changes)):
        return changes
    benchmarks = [
        plan.build_benchmarks(plan.trial_factory, version.trial, plan.modes)[benchmark_index]
        for version in pair
        if version.trial
    ]
    ((old, new),) = profile_interleaved(
        [[replace(benchmark, mode=benchmark.mode.eager) for benchmark in benchmarks]],
        plan.worker_config,
        update_progress,
    )
    return [
        replace(change, where=describe_regressed_layers(change.measure, old, new))
        if is_attributable(change)
        else change
        for change in changes
    ]


def check_against_commit(base: str, plan: VariantPlan, threshold: float, progress: ProgressReporter) -> Comparison:
    with tempfile.TemporaryDirectory() as temp_directory:
        checkout = Repository(Path.cwd()).create_checkout(base, Path(temp_directory, "base"))
        with progress.track_stage(f"Checking the working tree against {base}") as update_progress:
            paired_variants = [
                paired_variant
                for variant in plan.variants
                for paired_variant in (resolve_variant_in_checkout(checkout, variant), variant)
            ]
            versions = inspect_versions(plan, paired_variants)
            pairs = list(zip(versions[::2], versions[1::2], strict=True))
            changes = compare_versions(plan, pairs, RegressionThreshold(threshold), update_progress)
        if "accuracy" in plan.options.measure:
            changes += _train_and_compare_scores(plan, pairs, threshold, Path(temp_directory), progress)
    changes = [replace(change, text=change.text.replace(checkout.directory, base)) for change in changes]
    if not any(change.verdict.was_compared for change in changes):
        reasons = "; ".join(dict.fromkeys(change.text for change in changes))
        raise BadInputError(
            f"Nothing could be compared with {base} (--base) for --measure {','.join(plan.options.measure)}: "
            f"{reasons or 'no measure produced a result'}"
        )
    return Comparison(
        threshold,
        changes,
        _NOISY_TIMING_HINT if any(change.verdict is Verdict.INCONCLUSIVE for change in changes) else "",
    )


def _train_and_compare_scores(
    plan: VariantPlan,
    pairs: list[tuple[ModelVersion, ModelVersion]],
    threshold: float,
    temp_directory: Path,
    progress: ProgressReporter,
) -> list[Change]:
    if plan.data.problems:
        raise BadInputError(
            f"--measure accuracy requires --dataset {plan.data.info.name}, which is unavailable. "
            f"{plan.data.problems[0]}"
        )
    trainable_pairs = [pair for pair in pairs if all(version.trial for version in pair)]
    base_results, new_results = (
        _train_versions(plan, [pair[index] for pair in trainable_pairs], temp_directory / f"run{index}", progress)
        for index in (0, 1)
    )
    return compare_run_scores(base_results, new_results, threshold)


def _train_versions(
    plan: VariantPlan, versions: list[ModelVersion], run_directory: Path, progress: ProgressReporter
) -> Results:
    from bench.runner.execution import execute_plan  # Deferred, because it imports the report dependencies.

    builder = PlanBuilder(plan, plan.options.format_command("check"), identity={})
    builder.add_data(plan.data)
    for version in versions:
        assert version.trial is not None
        builder.add_trials(version.trial)
    run_directory.mkdir()
    return execute_plan(builder.build(), run_directory, progress)
