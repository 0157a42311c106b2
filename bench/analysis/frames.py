"""A run as flat tables, for its CSV files and for the DataFrames that `bench.load` returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bench.analysis import columns, stats
from bench.analysis.diagnostics import CalibrationBin, compute_expected_calibration_error
from bench.analysis.labels import serialize_overrides
from bench.analysis.scores import group_trials, select_best_groups
from bench.analysis.stats import Interval
from bench.analysis.throughput import Timing, collect_timings
from bench.config.modes import FP32
from bench.config.specs import ModelSpec
from bench.storage.records import ModelStats, ProfileRecord, Results, ScoreDetails, TrialRecord, TrialResult
from bench.storage.run_directory import REPORT_FILE

if TYPE_CHECKING:
    import pandas as pd


class FlatTable(NamedTuple):
    columns: list[str]
    rows: list[Mapping[str, object]]  # Missing keys become empty cells, and keys not in `columns` are ignored.

    def to_dataframe(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows, columns=self.columns)


def build_summary_table(results: Results, tree_estimators: bool = False) -> FlatTable:
    """Return one row per neural network trial, or per tree estimator trial if `tree_estimators` is true."""
    groups = [group for group in group_trials(results) if group.is_network != tree_estimators]
    best_groups = set(select_best_groups(groups))
    table = FlatTable(list(columns.SUMMARY_COLUMNS), [])
    for group in groups:
        table.columns.extend([name for name in group.overrides if name not in table.columns])
        for record in group.records:
            selected = None if results.study else group in best_groups and record.status.ok
            table.rows.append(
                {
                    **record.setting,
                    **_build_trial_row(record),
                    **_get_model_flags(group.model_stats),
                    "selected": selected,
                }
            )
    return table


def _build_trial_row(record: TrialRecord) -> dict[str, object]:
    row = vars(record) | {
        "status": str(record.status),
        "epochs": record.recipe.epochs if record.recipe else None,
        "setting": serialize_overrides(record.setting),
        "recipe": record.recipe_source,
    }
    if not isinstance(record, TrialResult):
        return dict.fromkeys(columns.SUMMARY_COLUMNS) | row
    bins = list(map(CalibrationBin._make, record.test.calibration or []))
    dummy_score = record.test.dummy_scores.get(record.metric)
    return row | {
        "top5": record.test.top5,
        "balanced_accuracy": _compute_test_balanced_accuracy(record.test),
        "accuracy": _compute_test_accuracy(record.test),
        "trivial_score": dummy_score.value if dummy_score else None,
        "calibration_error": compute_expected_calibration_error(bins) if bins else None,
    }


def _get_model_flags(model_stats: ModelStats | None) -> dict[str, object]:
    return {"pretrained": model_stats.is_pretrained, "altered": model_stats.altered or None} if model_stats else {}


def build_tuning_table(results: Results) -> FlatTable:
    """Return one row per hyperparameter search trial, with the recipe that it used."""
    table = FlatTable(list(columns.TUNING_COLUMNS), [])
    for record in results.search_trials.values():
        recipe = asdict(record.recipe) if record.recipe else record.arguments
        table.columns.extend([name for name in record.arguments if name not in table.columns])
        table.rows.append(recipe | vars(record) | record.setting | {"status": str(record.status)})
    return table


def _compute_test_accuracy(test_details: ScoreDetails) -> float | None:
    return sum(test_details.class_right) / test_details.samples if test_details.class_right else None


def _compute_test_balanced_accuracy(test_details: ScoreDetails) -> float | None:
    if not (test_details.class_right and test_details.class_samples):
        return None
    return stats.compute_balanced_accuracy_interval(test_details.class_right, test_details.class_samples).value


def build_throughput_table(results: Results) -> FlatTable:
    return FlatTable(
        list(columns.THROUGHPUT_COLUMNS), [_build_benchmark_row(timing) for timing in collect_timings(results)]
    )


def _build_benchmark_row(timing: Timing) -> dict[str, object]:
    benchmark = timing.benchmark
    row = vars(benchmark) | {
        "phase": str(benchmark.phase),
        "status": str(benchmark.status),
        "batch_limit": str(benchmark.batch_limit) if benchmark.batch_limit else None,
        "setting": serialize_overrides(timing.overrides),
        "rounds": None,
        **_get_model_flags(timing.model_stats),
    }
    if not timing.ok:
        return row
    speedup = Interval(1.0, 1.0, 1.0) if benchmark.mode == FP32.name else timing.compute_speedup(timing.fp32)
    if speedup:
        row |= {"speedup": speedup.value, "speedup_low": speedup.low, "speedup_high": speedup.high}
    return row | {
        "samples_per_s": timing.samples_per_s.value,
        "ci_low": timing.samples_per_s.low,
        "ci_high": timing.samples_per_s.high,
        **{f"latency_p{percentile}_ms": timing.compute_latency_ms(percentile) for percentile in (50, 95, 99)},
        "latency_samples": len(timing.latencies),
        "break_even_steps": timing.break_even_steps,
        "flops_per_s": timing.flops_per_s,
        "share_of_peak": timing.fraction_of_peak,
        "rounds": len(benchmark.rounds),
        "noisy": timing.is_noisy,
    }


def build_size_table(results: Results) -> FlatTable:
    table = FlatTable(list(columns.SIZE_COLUMNS), [])
    for model_stats in results.sizes.values():
        formatted_fields = {
            "status": str(model_stats.status),
            "setting": serialize_overrides(model_stats.arguments),
            "uncounted": ", ".join(model_stats.uncounted) or None,
        }
        table.rows.append(vars(model_stats) | formatted_fields | _get_model_flags(model_stats))
    return table


def _build_layer_table(results: Results) -> FlatTable:
    table = FlatTable(list(columns.LAYER_COLUMNS), [])
    for model_stats in results.sizes.values():
        table.rows.extend({"model": model_stats.model, **asdict(layer)} for layer in model_stats.layers)
    return table


def build_layer_cost_table(results: Results) -> FlatTable:
    table = FlatTable(list(columns.LAYER_COST_COLUMNS), [])
    for profile in results.profiles.values():
        for layer in profile.layers:
            derived_fields = {
                "output_shape": "x".join(map(str, layer.output_shape)),
                "forward_ms": 1000 * layer.forward_seconds,
                "backward_ms": 1000 * layer.backward_seconds,
                "share": layer.seconds / profile.seconds,
            }
            table.rows.append(_get_profile_fields(profile) | vars(layer) | derived_fields)
    return table


def build_stage_table(results: Results) -> FlatTable:
    table = FlatTable(list(columns.STAGE_COLUMNS), [])
    for profile in results.profiles.values():
        for stage, seconds in profile.stages.items():
            derived_fields = {"stage": stage, "ms": 1000 * seconds, "share": seconds / profile.seconds}
            table.rows.append(_get_profile_fields(profile) | derived_fields)
    return table


def _get_profile_fields(profile: ProfileRecord) -> dict[str, object]:
    return vars(profile) | {"phase": str(profile.phase), "setting": serialize_overrides(profile.setting)}


def _build_curve_table(results: Results) -> FlatTable:
    table = FlatTable(list(columns.CURVE_COLUMNS), [])
    for record in results.trials.values():
        trial_fields = {"trial": record.name, "model": record.model, "seed": record.seed, "fold": record.fold}
        table.rows.extend(
            {**trial_fields, "epoch": epoch_number, **vars(epoch)} for epoch_number, epoch in enumerate(record.curve, 1)
        )
    return table


@dataclass
class Run:
    """A stored run, with its records as pandas DataFrames.

    Each DataFrame is computed from `results` on first access and then cached.

    Attributes:
        folder: The run directory.
        results: All records of the run.
        python_specs: The specs of the models that were passed as Python objects, by name. Their code is not stored in
            the run directory.
    """

    folder: Path
    results: Results
    python_specs: dict[str, ModelSpec] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / REPORT_FILE

    @property
    def failures(self) -> list[str]:
        """An error message for each requested result that is missing. The list is empty if nothing failed."""
        return self.results.failures

    @cached_property
    def summary(self) -> "pd.DataFrame":
        """One row per neural network trial, with its status, scores and training time."""
        return build_summary_table(self.results).to_dataframe()

    @cached_property
    def baselines(self) -> "pd.DataFrame":
        """One row per gradient boosting trial, with the same base columns as `summary`."""
        return build_summary_table(self.results, tree_estimators=True).to_dataframe()

    @cached_property
    def throughput(self) -> "pd.DataFrame":
        """One row per benchmark (model, phase, mode and batch size), with its throughput, latency and speedup."""
        return build_throughput_table(self.results).to_dataframe()

    @cached_property
    def sizes(self) -> "pd.DataFrame":
        """One row per model instance, with its parameter count and FLOPs."""
        return build_size_table(self.results).to_dataframe()

    @cached_property
    def layers(self) -> "pd.DataFrame":
        """One row per layer of each model, with its type and parameter count."""
        return _build_layer_table(self.results).to_dataframe()

    @cached_property
    def layer_costs(self) -> "pd.DataFrame":
        """One row per profiled layer, with its FLOPs, memory use, and forward and backward time."""
        return build_layer_cost_table(self.results).to_dataframe()

    @cached_property
    def stages(self) -> "pd.DataFrame":
        """One row per stage of each profiled step, with its duration and its fraction of the step time."""
        return build_stage_table(self.results).to_dataframe()

    @cached_property
    def curves(self) -> "pd.DataFrame":
        """One row per epoch of each trial, with its losses, validation score and cumulative training time."""
        return _build_curve_table(self.results).to_dataframe()

    @cached_property
    def tuning(self) -> "pd.DataFrame":
        """One row per hyperparameter search trial, with its recipe and validation score."""
        return build_tuning_table(self.results).to_dataframe()
