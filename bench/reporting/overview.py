"""The summary and section types of a report, its results table, and `ReportData`, which combines runs."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from bench.analysis.diagnostics import compute_balanced_accuracy, compute_top5_accuracy
from bench.analysis.frames import Run
from bench.analysis.scores import TrialGroup, group_trials, select_best_groups
from bench.analysis.sweeps import Sweep, TuningSummary, find_sweeps, summarize_tuning
from bench.analysis.throughput import Timing, collect_timings, find_highest_throughput
from bench.config.specs import Phase, SplitStrategy
from bench.reporting.formatting import (
    PHASE_LABELS,
    capitalize_first_letter,
    format_duration,
    format_flops,
    format_score,
    format_score_label,
    format_stats_label,
    make_score_cell,
    make_throughput_cell,
)
from bench.storage.data_info import DatasetType
from bench.storage.figures import Cell, Chart, Row, Table
from bench.storage.records import ModelStats
from bench.storage.status import Status
from bench.tasks import ACCURACY, BALANCED_ACCURACY

_SAMPLING_UNITS = {SplitStrategy.RANDOM: "samples", SplitStrategy.GROUP: "groups", SplitStrategy.TIME: "periods"}


@dataclass
class Summary:
    """The main results, shown at the top of the page and at the end of the terminal output."""

    title: str
    context: list[str]  # The subtitle items, such as the epoch count, seed count and hardware.
    findings: list[str]  # The result sentences. The first is the headline.
    chart: Chart | None = None
    premises: dict[str, str] = field(default_factory=dict)  # A study's claim and setup, shown before its results.
    recommendations: Table | None = None  # The recommended mode for each model and phase.
    code: str = ""  # The PyTorch snippet that enables the recommended modes.
    caveats: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ImageSet:
    caption: str
    detail: str
    pngs: list[str]  # The Base64-encoded PNG images.


@dataclass(frozen=True)
class Gallery:
    title: str
    groups: list[ImageSet]


@dataclass
class Section:
    """A section of the report. An empty section is falsy and is omitted from the page."""

    title: str
    text: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    galleries: list[Gallery] = field(default_factory=list)
    collapsed: list[Table] = field(default_factory=list)  # Long tables, which are collapsed by default.
    listings: dict[str, str] = field(default_factory=dict)  # Preformatted text, keyed by heading.
    notes: list[str] = field(default_factory=list)  # Footnotes on the methodology.

    def __bool__(self) -> bool:
        has_points = any(chart.points for chart in self.charts)
        has_rows = any(table.rows for table in self.tables + self.collapsed)
        return bool(self.text or self.galleries or self.listings or has_points or has_rows)


def build_results_table(
    groups: list[TrialGroup], stats_by_run: list[tuple[str, ModelStats]], timings: list[Timing], title: str = ""
) -> Table:
    """Return a table with one row per trial group and one per model that was not trained.

    `stats_by_run` holds (run name, model statistics) pairs.
    """
    has_multiple_datasets = len({group.data.name for group in groups}) > 1
    rows: list[Row] = []
    for group in groups:
        # Omit training-step throughput, which is not comparable with the training time. The training cost section
        # explains the difference.
        cost_cells = _make_size_cells(group.model_stats, group) | _make_throughput_cells(
            group.filter_timings(timings), Phase.INFERENCE
        )
        rows.append(
            _make_name_cells(group, has_multiple_datasets)
            | _make_score_cells(group)
            | _make_training_cells(group)
            | cost_cells
            | _make_status_cells(group.status)
        )
    rows += [
        _make_name_cells(group, has_multiple_datasets) | _make_score_cells(group)
        for group in _collect_dummy_baselines(groups)
    ]
    trained_models = {(group.run, group.model) for group in groups}
    for run_name, stats in stats_by_run:
        if (run_name, stats.model) not in trained_models:
            model_timings = [
                timing for timing in timings if (timing.run, timing.benchmark.network) == (run_name, stats.name)
            ]
            row = {"Model": format_stats_label(stats, run_name)}
            rows.append(
                row
                | _make_size_cells(stats)
                | _make_throughput_cells(model_timings, *Phase)
                | _make_status_cells(stats.status)
            )
    return Table.from_rows(title, rows, _format_results_caption(groups, timings))


def _collect_dummy_baselines(groups: list[TrialGroup]) -> list[TrialGroup]:
    """Return one dummy baseline per test split.

    A study's synthetic datasets are skipped, because they differ only in their features.
    """
    real_data_groups = [group for group in groups if group.data.kind is not DatasetType.VECTORS]
    return list(
        {
            (group.data.name, group.data.test_split_key): group.dummy_baseline
            for group in real_data_groups
            if group.dummy_baseline
        }.values()
    )


def _make_name_cells(group: TrialGroup, include_dataset: bool) -> Row:
    return {"Model": group.label, "Data": group.data.name if include_dataset else None}


def _format_results_caption(groups: list[TrialGroup], timings: list[Timing]) -> str:
    sentences = []
    if seed_count := max((len(group.records_by_seed) for group in groups), default=0):
        seed_clause = (
            f" and the {seed_count} seeds" if seed_count > 1 else " only; add --seeds 0,1,2 to cover the seeds too"
        )
        units = " or ".join(dict.fromkeys(_SAMPLING_UNITS[group.data.split.kind] for group in groups))
        sentences.append(f"Under each score is its 95% interval, which covers the choice of test {units}{seed_clause}.")
    if seed_count > 1:
        sentences.append("Training time is the mean per seed.")
    if log_metric_labels := [group.metric.label for group in groups if group.data.log_target]:
        sentences.append(f"The {log_metric_labels[0]} is computed on the logarithm of the target.")
    if _collect_dummy_baselines(groups):
        sentences.append("The dummy baseline ignores the inputs and always outputs the best constant prediction.")
    if any(len({record.params for record in group.trials}) > 1 for group in groups):
        sentences.append(
            "A tabular model has one input per category in its training rows, so parameter counts differ by fold."
        )
    if any(timing.ok for timing in timings):
        sentences.append("Throughput is for the recommended mode, at its best batch size.")
    return " ".join(sentences)


def _make_status_cells(status: Status) -> Row:
    return {"Status": None if status.ok else str(status)}


def _make_score_cells(group: TrialGroup) -> Row:
    if not group.trials:
        return {}
    metric = group.metric
    row: Row = {capitalize_first_letter(format_score_label(group.data)): make_score_cell(group.score, metric)}
    if metric != ACCURACY and (accuracy_group := group.convert_to_metric(ACCURACY)):
        row["Accuracy"] = make_score_cell(accuracy_group.score, ACCURACY)
    row["Top-5"] = make_score_cell(compute_top5_accuracy(group), ACCURACY)
    if group.data.imbalanced and metric != BALANCED_ACCURACY:
        row["Balanced accuracy"] = make_score_cell(compute_balanced_accuracy(group), BALANCED_ACCURACY)
    return row


def _make_training_cells(group: TrialGroup) -> Row:
    if not group.trials:
        return {}
    val_cell = None if group.val_score is None else Cell(format_score(group.val_score, group.metric), group.val_score)
    return {"Validation": val_cell, "Training time": make_training_time_cell(group)}


def make_training_time_cell(group: TrialGroup) -> Cell:
    """Return the training time for all folds of one seed. Times from different hardware are never pooled."""
    fold_count = group.data.folds or 1
    seconds_by_hardware = group.total_seconds_by_hardware
    qualifiers = [f"for {fold_count} folds"] if fold_count > 1 else []
    if len(seconds_by_hardware) > 1:
        qualifiers.append(f"on {' or '.join(seconds_by_hardware)}")
    return Cell(
        " or ".join(map(format_duration, seconds_by_hardware.values())),
        min(seconds_by_hardware.values()),
        " ".join(qualifiers),
    )


def format_param_count(group: TrialGroup, formatter: Callable[[int], str] = "{:,}".format) -> str:
    """Format the parameter count of the trained models, as a range if it differs between folds of tabular data."""
    return _format_count_range([record.params for record in group.trials if record.params], formatter)


def format_trained_params(group: TrialGroup) -> str:
    """Format the number of trained parameters. Return "" if all parameters were trained or the count is unknown."""
    counts = [record.trained_params for record in group.trials if record.trained_params not in (None, record.params)]
    return _format_count_range([count or 0 for count in counts], "{:,}".format)


def _format_count_range(counts: list[int], formatter: Callable[[int], str]) -> str:
    return " to ".join(dict.fromkeys(map(formatter, [min(counts), max(counts)]))) if counts else ""


def _make_size_cells(stats: ModelStats | None, group: TrialGroup | None = None) -> Row:
    if not (stats and stats.status.ok):
        return {}
    trained_text = "" if stats.trained_params in (None, stats.params) else f"{stats.trained_params:,}"
    params_cell = Cell(f"{stats.params:,}", stats.params, trained_text and f"{trained_text} trainable")
    if group and group.trials and group.trials[0].params:
        trained_text = format_trained_params(group)
        params_cell = Cell(
            format_param_count(group), group.trials[0].params, trained_text and f"{trained_text} trained"
        )
    flops_cell = Cell(format_flops(stats), stats.flops)
    return {"Parameters": params_cell, "FLOPs": flops_cell}


def _make_throughput_cells(timings: list[Timing], *phases: Phase) -> Row:
    row: Row = {}
    for phase in phases:
        if fastest := find_highest_throughput(timings, phase):
            conditions = f"{fastest.benchmark.mode}, batch {fastest.benchmark.batch_size:,}"
            row[f"{PHASE_LABELS[phase].capitalize()} samples/s"] = make_throughput_cell(fastest, conditions)
    return row


class ReportData:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = dict(zip(_make_run_names([run.folder for run in runs]), runs, strict=True))
        self.study = runs[0].results.study if len(runs) == 1 else None
        self.trial_groups = [group for name, run in self.runs.items() for group in group_trials(run.results, name)]
        self.timings = [timing for name, run in self.runs.items() for timing in collect_timings(run.results, name)]
        self.stats_by_run = [(name, stats) for name, run in self.runs.items() for stats in run.results.sizes.values()]
        self.model_stats = [stats for _, stats in self.stats_by_run]
        self.profiles = [
            (name, replace(profile, model=run.results.sizes[profile.network].label))
            for name, run in self.runs.items()
            for profile in run.results.profiles.values()
        ]
        infos = [info for run in runs for info in run.results.datasets.values()]
        self.datasets = list({(info.name, info.fingerprint): info for info in infos}.values())
        self.tracebacks = {model: text for run in runs for model, text in run.results.tracebacks.items()}
        # A study reports every trial group. A sweep reports only the best group of each model.
        self.reported_groups = (
            self.trial_groups if any(run.results.study for run in runs) else select_best_groups(self.trial_groups)
        )

    @cached_property
    def comparisons(self) -> list[list[TrialGroup]]:
        """The scored trial groups, partitioned by test split."""
        groups_by_split = defaultdict(list)
        for group in self.reported_groups:
            if group.trials:
                groups_by_split[group.data.name, group.data.test_split_key].append(group)
        return list(groups_by_split.values())

    @cached_property
    def tuning_results(self) -> list[TuningSummary]:
        return [
            result
            for name, run in self.runs.items()
            for result in summarize_tuning(run.results, self.trial_groups, name)
        ]

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """The sweeps, best validation score first. Sweeps with only one scored configuration come last."""

        def get_sort_key(sweep: Sweep) -> tuple[bool, float]:
            return len(sweep.scored_groups) == 1, -sweep.best.val_ranking_key

        return sorted(find_sweeps(self.trial_groups), key=get_sort_key)

    @cached_property
    def results_table(self) -> Table:
        return build_results_table(self.reported_groups, self.stats_by_run, self.timings)


def _make_run_names(run_directories: list[Path]) -> list[str]:
    """Return a short, unique path suffix for each of `run_directories`. A single run has an empty name."""
    if len(run_directories) == 1:
        return [""]
    paths = [directory.resolve() for directory in run_directories]
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    return [os.path.relpath(path, os.path.commonpath(paths)) for path in paths]
