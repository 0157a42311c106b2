"""The self-contained HTML report, and the other files that are derived from results.json."""

from collections.abc import Iterable
from pathlib import Path

import jinja2

from bench.analysis.frames import (
    FlatTable,
    Run,
    build_layer_cost_table,
    build_size_table,
    build_stage_table,
    build_summary_table,
    build_throughput_table,
    build_tuning_table,
)
from bench.analysis.scores import TrialGroup, convert_to_primary_metric, rank_by_test_score
from bench.reporting import scores
from bench.reporting.charts import Palette, render_chart
from bench.reporting.cost import build_training_cost_section
from bench.reporting.formatting import format_comparison_label
from bench.reporting.layers import build_parameter_section, build_profile_section
from bench.reporting.method import build_data_section, build_methodology_section
from bench.reporting.mistakes import build_class_error_section, build_residuals_section, build_robustness_section
from bench.reporting.overview import ReportData, Section, Summary
from bench.reporting.speed import build_speed_section
from bench.reporting.summary import build_summary
from bench.reporting.tuning import build_tuning_section
from bench.storage.records import Results, StudyRecord
from bench.storage.run_directory import (
    BASELINES_FILE,
    LAYERS_FILE,
    REPORT_FILE,
    SIZES_FILE,
    STAGES_FILE,
    SUMMARY_FILE,
    THROUGHPUT_FILE,
    TUNING_FILE,
    write_atomically,
    write_csv,
)

_MAX_GROUPS_PER_CHART = 10
# The maximum number of failures, and separately of caveats, in the summary. The Problems section lists the rest.
_MAX_SUMMARY_NOTICES = 3
_JINJA_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def render_page(runs: list[Run]) -> str:
    view = ReportData(runs)
    summary = build_summary(view)
    sections = _build_study_sections(view, view.study) if view.study else _build_run_sections(view)
    for section in sections:
        section.charts = [chart for chart in section.charts if chart != summary.chart]
    return render_template(
        summary,
        [
            *sections,
            build_data_section(view.datasets),
            build_methodology_section(view.runs, view.reported_groups, view.model_stats),
        ],
        commands=[run.results.command for run in runs],
        tracebacks=view.tracebacks,
        palette_names=[*(stats.model for stats in view.model_stats), *(group.model for group in view.trial_groups)],
    )


def render_template(
    summary: Summary,
    sections: list[Section],
    commands: list[str],
    tracebacks: dict[str, str] | None = None,
    palette_names: Iterable[str] = (),
) -> str:
    """Render the page template. The first palette colors are assigned to `palette_names`, in order."""
    palette = Palette(palette_names)
    overflow_notices = [*summary.failures[_MAX_SUMMARY_NOTICES:], *summary.caveats[_MAX_SUMMARY_NOTICES:]]
    problems_section = Section("Problems", overflow_notices, listings=tracebacks or {})
    return _JINJA_ENVIRONMENT.get_template("page.html").render(
        summary=summary,
        max_notices=_MAX_SUMMARY_NOTICES,
        sections=list(filter(None, [problems_section, *sections])),
        draw_chart=lambda chart, in_summary=False: render_chart(chart, palette, in_summary),
        commands=commands,
    )


def _build_run_sections(view: ReportData) -> list[Section]:
    sections = [
        scores.build_results_section(view.results_table, view.comparisons),
        scores.build_sweep_section(view.sweeps),
        build_tuning_section(view.tuning_results),
    ]
    for groups in view.comparisons:
        for section in _build_comparison_sections(view, rank_by_test_score(groups)[:_MAX_GROUPS_PER_CHART]):
            if len(view.comparisons) > 1:
                section.title += f": {format_comparison_label(groups)}"
            sections.append(section)
    return [
        *sections,
        build_speed_section(view.timings),
        build_profile_section(view.profiles),
        build_parameter_section(view.model_stats, view.trial_groups),
    ]


def _build_comparison_sections(view: ReportData, groups: list[TrialGroup]) -> list[Section]:
    info = groups[0].data
    headline_groups = convert_to_primary_metric(groups)
    sections = [build_training_cost_section(headline_groups, view.timings), scores.build_learning_curve_section(groups)]
    if info.task.has_classes:
        run_directories = {name: run.folder for name, run in view.runs.items()}
        sections += [build_class_error_section(groups, run_directories), build_robustness_section(groups)]
    else:
        sections.append(build_residuals_section(groups))
    if info.folds:
        sections.append(scores.build_fold_section(headline_groups))
    return sections


def _build_study_sections(view: ReportData, study: StudyRecord) -> list[Section]:
    measurements = Section("Measurements", study.findings[1:], study.charts, study.tables, notes=study.notes)
    return [measurements, Section("Trials", tables=[view.results_table]), build_speed_section(view.timings)]


def write_outputs(run_directory: Path, results: Results) -> None:
    write_table(run_directory / SUMMARY_FILE, build_summary_table(results))
    write_table(run_directory / THROUGHPUT_FILE, build_throughput_table(results))
    write_table(run_directory / SIZES_FILE, build_size_table(results))
    optional_tables = {
        BASELINES_FILE: build_summary_table(results, tree_estimators=True),
        LAYERS_FILE: build_layer_cost_table(results),
        STAGES_FILE: build_stage_table(results),
        TUNING_FILE: build_tuning_table(results),
    }
    for name, table in optional_tables.items():
        if table.rows:
            write_table(run_directory / name, table)
    write_atomically(run_directory / REPORT_FILE, render_page([Run(run_directory, results)]))


def write_table(path: Path, table: FlatTable) -> None:
    write_csv(path, table.columns, ([row.get(column) for column in table.columns] for row in table.rows))
