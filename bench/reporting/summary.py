"""The summary, with its caveats, that leads the page, the terminal output and a notebook cell."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from bench.analysis.frames import Run
from bench.analysis.labels import format_field_name, format_model_label
from bench.analysis.scores import (
    TrialGroup,
    convert_to_primary_metric,
    is_significantly_better,
    is_underpowered,
    rank_by_test_score,
)
from bench.analysis.throughput import NOISE_THRESHOLD, Timing
from bench.config.recipe import Recipe
from bench.reporting import scores, speed
from bench.reporting.formatting import (
    MAX_LISTED_NAMES,
    format_comparison_label,
    format_dataset_label,
    format_list,
    format_score,
    format_stats_label,
    pluralize,
)
from bench.reporting.method import describe_missing_values, format_input_shape, format_split_method
from bench.reporting.overview import ReportData, Summary
from bench.reporting.recommendations import (
    build_recommendation_table,
    describe_unsupported_modes,
    generate_recommended_code,
)
from bench.reporting.scores import (
    build_sensitivity_charts,
    compute_score_margin,
    describe_tie_breaks,
    select_headline_groups,
    summarize_sweep,
)
from bench.reporting.tuning import summarize_tuning
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import ModelStats, StudyRecord
from bench.storage.status import Outcome, Status
from bench.tasks import UNLABELED

# The relative half-width of a throughput's interval from which its uncertainty is reported as a factor, not as a
# percentage.
_HIGH_NOISE_THRESHOLD = 0.5

_MAX_NAMES_IN_TITLE = 3
_MAX_SUMMARY_CHART_GROUPS = 8

# The CSS classes disable MathJax, which would parse a name with two dollar signs as a formula.
_NOTEBOOK_TEMPLATE = """\
<div class="tex2jax_ignore mathjax_ignore">
{% for sentence in sentences %}<p>{{ sentence }}</p>{% endfor %}
{% for table in tables if table %}
<table><thead><tr>{% for column in table.columns %}<th>{{ column }}</th>{% endfor %}</tr></thead><tbody>
{% for row in table.rows %}<tr>
{% for cell in row %}<td>{{ cell.text }}<br><small>{{ cell.detail }}</small></td>{% endfor %}
</tr>{% endfor %}
</tbody></table>
<p><small>{{ table.caption }}</small></p>
{% endfor %}
<p><small>Report: {{ report }}</small></p>
</div>"""


def collect_caveats(view: ReportData) -> list[str]:
    """Return the unique caveats for `view`, most severe first."""
    comparisons = [] if view.study else view.comparisons
    caveats = [caveat for info in view.datasets for caveat in info.caveats]
    caveats += _check_comparisons(comparisons, _check_beats_dummy_baseline)
    caveats += _collect_model_warnings(view.model_stats)
    caveats += _describe_fallbacks(view.trial_groups)
    caveats += _check_comparisons(comparisons, _check_comparable_training)
    caveats += _check_comparisons(comparisons, _check_single_seed_margin)
    caveats.append(_check_timing_noise(view.timings))
    if len(view.runs) > 1:
        caveats.append("The runs were measured at different times, so machine load may explain a difference in speed.")
    return list(dict.fromkeys(filter(None, caveats)))


def _check_comparisons(comparisons: list[list[TrialGroup]], check: Callable[[list[TrialGroup]], str]) -> list[str]:
    """Return the caveats from applying `check` to each of `comparisons`. `check` returns "" if there is no caveat."""
    labeled_caveats = [(format_comparison_label(groups), caveat) for groups in comparisons if (caveat := check(groups))]
    return [f"On {label}: {caveat}" if len(comparisons) > 1 else caveat for label, caveat in labeled_caveats]


def collect_failures(view: ReportData) -> list[str]:
    """Return one message per distinct failure, listing the models that it affected."""
    labels_by_failure = defaultdict(list)
    for run_name, stats in view.stats_by_run:
        labels_by_failure["Could not build", stats.status].append(format_stats_label(stats, run_name))
    for group in view.trial_groups:
        if group.model_stats is None or group.model_stats.status.ok:
            labels_by_failure["Could not train", group.status].append(group.label)
    for timing in view.timings:
        if timing.model_stats.status.ok:
            labels_by_failure["Could not finish timing", timing.benchmark.status].append(timing.label)
    for run_name, profile in view.profiles:
        labels_by_failure["Could not profile", profile.status].append(
            format_model_label(profile.model, profile.setting, run_name)
        )
    problems = [problem for run in view.runs.values() for problem in run.results.problems]
    messages = [
        _format_failure(prefix, labels, status)
        for (prefix, status), labels in labels_by_failure.items()
        if status.is_failure
    ]
    return list(dict.fromkeys([*problems, *messages]))


def _format_failure(prefix: str, labels: list[str], status: Status) -> str:
    reason = status.reason if status.outcome is Outcome.FAILED else str(status)
    reason_names_model = reason.startswith(f"{format_list(labels)} cannot ")
    return reason if reason_names_model else f"{prefix} {format_list(labels)}: {reason}"


def _check_beats_dummy_baseline(groups: list[TrialGroup]) -> str:
    best = select_headline_groups(groups)[0]
    if best.dummy_baseline is None or is_significantly_better(best, best.dummy_baseline):
        return ""
    dummy_score = format_score(best.dummy_baseline.score.value, best.metric)
    caveat = f"No model significantly beats the dummy baseline, which ignores the inputs and scores {dummy_score}."
    if (
        is_underpowered(best, best.dummy_baseline)
        and best.sign * (best.score.value - best.dummy_baseline.score.value) > 0
    ):
        caveat += " The test set is too small to be conclusive; --folds tests all of the data."
    return caveat


def _collect_model_warnings(model_stats: list[ModelStats]) -> list[str]:
    warnings = [warning for stats in model_stats for warning in stats.warnings]
    undercounted = [stats for stats in model_stats if stats.uncounted]
    return warnings + [f"The FLOPs of {stats.model} exclude: {', '.join(stats.uncounted)}." for stats in undercounted]


def _describe_fallbacks(groups: list[TrialGroup]) -> list[str]:
    notices = []
    for group in groups:
        for reason, count in Counter(group.list_fallbacks()).items():
            label = (
                group.label
                if count == len(group.records)
                else f"{group.label} ({count} of {len(group.records)} trials)"
            )
            notices.append(
                f"{label} was retrained in eager fp32, and its time includes the first attempt. "
                f"Optimized mode {reason}."
            )
    return notices


def _check_comparable_training(groups: list[TrialGroup]) -> str:
    neural_groups = [group for group in groups if group.is_network]
    pretrained_models = [
        group.model for group in neural_groups if group.model_stats and group.model_stats.is_pretrained
    ]
    if 0 < len(pretrained_models) < len(neural_groups):
        return f"Only {format_list(pretrained_models)} had pretrained weights."
    if len({_get_recipe_key(group) for group in neural_groups}) < 2:
        return ""
    return "The training recipes differ, so this compares more than the architectures."


def _get_recipe_key(group: TrialGroup) -> Recipe | None:
    """Return the recipe of `group` without width scaling, which changes `lr` and `weight_decay` for each model."""
    recipe = group.trials[0].recipe
    if recipe is None or not recipe.lr_width:
        return recipe
    return replace(recipe, lr=0, weight_decay=round(recipe.lr * recipe.weight_decay, 9))


def _check_single_seed_margin(groups: list[TrialGroup]) -> str:
    best, *others = select_headline_groups(groups)
    if not (others and len(best.records_by_seed) == 1 and is_significantly_better(best, others[0])):
        return ""
    score_margin = compute_score_margin(best, others[0])
    return (
        "The score difference is uncertain and based on one seed; add --seeds 0,1,2."
        if score_margin.low < score_margin.value / 2
        else ""
    )


def _check_timing_noise(timings: list[Timing]) -> str:
    intervals = [timing.samples_per_s for timing in timings if timing.ok]
    max_relative_error = max((interval.half_width / interval.value for interval in intervals), default=0)
    if max_relative_error <= NOISE_THRESHOLD:
        return ""
    if max_relative_error < _HIGH_NOISE_THRESHOLD:
        return f"Timings were noisy: throughputs are uncertain by up to ±{max_relative_error:.0%}."
    factor = max(interval.high / interval.value for interval in intervals)
    return f"Timings were noisy: throughputs are uncertain by up to a factor of {factor:.1f}. Increase --time-budget."


def build_summary(view: ReportData) -> Summary:
    if view.study:
        summary = _build_study_summary(view.study, view.datasets)
    elif view.comparisons:
        summary = _build_score_summary(view)
    else:
        summary = _build_unscored_summary(view)
    if not view.study:  # A study that compares modes reports them in its own tables.
        _add_recommendations(summary, view)
    summary.context += dict.fromkeys(run.results.environment.hardware for run in view.runs.values())
    summary.caveats = collect_caveats(view)
    summary.failures = collect_failures(view)
    return summary


def _build_study_summary(study: StudyRecord, datasets: list[DataInfo]) -> Summary:
    dataset_names = [info.name for info in datasets if info.kind is not DatasetType.VECTORS]  # Skip synthetic datasets.
    premises = {"Claim": study.claim, "Setup": study.method}
    return Summary(
        study.title,
        list(filter(None, [study.source, *(dataset_names if len(dataset_names) <= 2 else [])])),
        study.findings[:1],
        next(iter(study.charts), None),
        premises={name: text for name, text in premises.items() if text},
    )


def _build_score_summary(view: ReportData) -> Summary:
    findings = [summarize_sweep(sweep) for sweep in view.sweeps[:MAX_LISTED_NAMES]]
    findings.append(describe_tie_breaks(view.sweeps[:MAX_LISTED_NAMES]))
    for groups in view.comparisons:
        prefix = "After the sweep, " if view.sweeps else ""
        if len(view.comparisons) > 1:
            prefix = f"On {format_dataset_label(groups[0].data)}, "
        findings += [
            prefix + scores.format_headline(groups),
            scores.describe_expected_ranges(groups),
            scores.describe_class_imbalance(groups),
        ]
    findings.append(summarize_tuning(view.tuning_results))
    first_comparison = view.comparisons[0]
    if len(view.comparisons) == 1:
        findings += [
            *scores.describe_model_costs(first_comparison, view.timings),
            describe_missing_values(first_comparison[0].data, brief=True),
        ]
    if view.sweeps:
        chart = build_sensitivity_charts(view.sweeps)[0]
    else:
        chart = scores.build_score_chart(
            rank_by_test_score(convert_to_primary_metric(first_comparison))[:_MAX_SUMMARY_CHART_GROUPS]
        )
    if len(view.comparisons) > 1:
        chart.title += f" on {format_dataset_label((view.sweeps[0].best if view.sweeps else first_comparison[0]).data)}"
    return Summary(
        _format_report_title(view), _build_subtitle_items(view, first_comparison), list(filter(None, findings)), chart
    )


def _format_model_names(view: ReportData) -> str:
    labels = {stats.model: stats.label for stats in view.model_stats}
    names = list(
        dict.fromkeys([*labels.values(), *(labels.get(group.model, group.model) for group in view.trial_groups)])
    )
    return format_list(names) if 0 < len(names) <= _MAX_NAMES_IN_TITLE else pluralize(len(names), "model")


def _format_report_title(view: ReportData) -> str:
    dataset_labels = format_list(map(format_dataset_label, view.datasets), _MAX_NAMES_IN_TITLE)
    if len(view.runs) > 1 and len(view.comparisons) > 1:
        return f"{len(view.runs)} runs on {dataset_labels}"
    if view.sweeps:
        fields = format_list(
            (format_field_name(name) for sweep in view.sweeps for name in sweep.values_by_field), _MAX_NAMES_IN_TITLE
        )
        return f"Sweep of {fields} on {dataset_labels}"
    info = view.datasets[0]
    if len(view.datasets) == 1 and info.kind is DatasetType.TABLE and info.target:
        return f"Predicting {info.target} in {dataset_labels}"
    return f"{_format_model_names(view)} on {dataset_labels}"


def _build_subtitle_items(view: ReportData, groups: list[TrialGroup]) -> list[str]:
    if len(view.comparisons) > 1:
        return []
    info = groups[0].data
    items = [] if info.split.is_random else [f"split {format_split_method(info)}"]
    epoch_counts = {group.records[0].recipe.epochs for group in view.trial_groups if group.records[0].recipe}
    seed_counts = {len(group.records_by_seed) for group in groups}
    for counts, noun in (({info.folds or 0}, "fold"), (epoch_counts, "epoch"), (seed_counts, "seed")):
        if len(counts) == 1 and min(counts):
            items.append(pluralize(min(counts), noun))
    return items


def _build_unscored_summary(view: ReportData) -> Summary:
    context = [f"inputs of {format_input_shape(info)}" for info in view.datasets if info.task != UNLABELED]
    findings = ["No model could be scored."] if view.trial_groups else []
    valid_stats = [(run_name, stats) for run_name, stats in view.stats_by_run if stats.status.ok]
    summary = Summary(_format_model_names(view), context, findings)
    if any(timing.ok for timing in view.timings):
        summary.title = f"Speed of {_format_model_names(view)}"
        summary.findings += speed.summarize_speed(view.timings)
        summary.chart = speed.build_summary_throughput_chart(view.timings)
    elif valid_stats:
        summary.title = f"Size of {_format_model_names(view)}"
        summary.findings += speed.summarize_model_stats(valid_stats)
        summary.chart = speed.build_model_size_chart(valid_stats)
    elif not findings:
        summary.findings = ["Nothing could be measured."]
    if view.trial_groups:
        summary.title = _format_report_title(view)
    return summary


def _add_recommendations(summary: Summary, view: ReportData) -> None:
    timings = view.timings
    if view.sweeps:
        timings = [timing for group in view.reported_groups for timing in group.filter_timings(view.timings)]
    summary.recommendations = build_recommendation_table(timings)
    summary.code = generate_recommended_code(
        timings, {name: run.results.environment.device for name, run in view.runs.items()}
    )
    if not summary.recommendations and (reasons := describe_unsupported_modes(timings)):
        summary.findings.append(reasons)


def render_notebook_html(run: Run) -> str:
    view = ReportData([run])
    summary = build_summary(view)
    sentences = [*summary.premises.values(), *summary.findings, *summary.caveats, *summary.failures]
    import jinja2  # Imported lazily, because the terminal output does not need it.

    template = jinja2.Template(_NOTEBOOK_TEMPLATE, autoescape=True)
    return template.render(sentences=sentences, tables=[view.results_table, summary.recommendations], report=run.report)
