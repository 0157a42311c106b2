"""Findings and sections on scores: model comparisons, learning curves and sweeps.

A model is reported as better only if the difference is statistically significant.
"""

import itertools

from bench.analysis.diagnostics import FitDiagnosis, classify_fit, compute_mean_curve
from bench.analysis.labels import format_field_name, format_override_value, format_overrides
from bench.analysis.scores import (
    TrialGroup,
    compute_score_difference,
    convert_to_primary_metric,
    has_same_test_set,
    is_significantly_better,
    is_underpowered,
    rank_by_test_score,
)
from bench.analysis.stats import Interval
from bench.analysis.sweeps import Sweep, sort_override_values
from bench.analysis.throughput import Timing, find_highest_throughput
from bench.config.specs import Phase
from bench.reporting.formatting import (
    MAX_LISTED_NAMES,
    capitalize_first_letter,
    compute_rounded_difference,
    format_count,
    format_difference_interval,
    format_list,
    format_number,
    format_score,
    format_score_difference,
    format_score_label,
    get_percent_axis,
)
from bench.reporting.overview import (
    Section,
    build_results_table,
    format_param_count,
    format_trained_params,
    make_training_time_cell,
)
from bench.storage.figures import Chart, Table

_MAX_SWEEPS_PER_CHART = 6

_MAX_CURVE_POINTS = 60
_MIN_CURVE_EPOCHS = 3
# The maximum number of trial groups for which all pairs are compared. With more, each is compared only with the best.
_MAX_GROUPS_FOR_ALL_PAIRS = 3
_MAX_PAIRED_COMPARISONS = 9
_MAX_EXPANDED_ROWS = 12


def describe_paired_comparison(first: TrialGroup, second: TrialGroup) -> str:
    """Describe which of two trial groups is better on the same test samples, with the interval of the difference."""
    better, worse = rank_by_test_score([first, second])
    margin_text = format_difference_interval(compute_score_margin(better, worse), first.metric)
    if is_significantly_better(better, worse):
        return f"{better.label} beats {worse.label} by {margin_text}."
    caveat = "the test set is too small to confirm" if is_underpowered(better, worse) else "is within noise"
    return f"{better.label} and {worse.label} differ by {margin_text}, which {caveat}."


def compute_score_margin(first: TrialGroup, second: TrialGroup) -> Interval:
    """Return the margin by which `first` is better than `second`.

    The point estimate is computed from the rounded scores, so that it is consistent with the displayed values.
    """
    interval = (
        compute_score_difference(second, first)
        if first.metric.higher_is_better
        else compute_score_difference(first, second)
    )
    rounded_margin = first.sign * compute_rounded_difference(first.score.value, second.score.value, first.metric)
    # If both scores round to the same value, use the exact difference to two significant figures.
    rounded_margin = rounded_margin or float(f"{interval.value:.2g}")
    return Interval(rounded_margin, min(interval.low, rounded_margin), max(interval.high, rounded_margin))


def select_headline_groups(groups: list[TrialGroup]) -> list[TrialGroup]:
    """Return the one or two trial groups that the headline compares, best first.

    If `groups` includes gradient boosting, it is compared with the best neural network.
    """
    ranking = rank_by_test_score(convert_to_primary_metric(groups))
    tree_groups = [group for group in ranking if not group.is_network]
    neural_groups = [group for group in ranking if group.is_network]
    return rank_by_test_score([neural_groups[0], tree_groups[0]]) if tree_groups and neural_groups else ranking[:2]


def format_headline(groups: list[TrialGroup]) -> str:
    """Return the headline sentence for `groups`, which must have been scored on the same test samples."""
    best, *others = select_headline_groups(groups)
    metric_label = format_score_label(best.data)
    if not others:
        return f"{best.name} reaches {_format_group_score(best)} {metric_label}."
    (second,) = others
    first_name, second_name = (_format_headline_name(group, groups) for group in (best, second))
    scores_text = f"{metric_label} {_format_group_score(best)} against {_format_group_score(second)}"
    if is_underpowered(best, second):
        return f"{first_name} leads {second_name}, but the test set is too small to be sure: {scores_text}."
    if not is_significantly_better(best, second):
        return (
            f"{first_name} and {second_name} tie within noise: "
            f"{metric_label} {_format_group_score(best)} and {_format_group_score(second)}."
        )
    margin_text = format_score_difference(compute_score_margin(best, second).value, best.metric)
    return f"{first_name} beats {second_name} by {margin_text}: {scores_text}."


def _format_group_score(group: TrialGroup) -> str:
    return format_score(group.score.value, group.metric)


def _format_headline_name(group: TrialGroup, groups: list[TrialGroup]) -> str:
    neural_groups = [candidate for candidate in groups if candidate.is_network]
    is_best_of_several = group.is_network and 1 < len(neural_groups) < len(groups)
    return f"{group.name} (the best network)" if is_best_of_several else group.name


def describe_class_imbalance(groups: list[TrialGroup]) -> str:
    best = select_headline_groups(groups)[0]
    if not (best.data.imbalanced and best.dummy_baseline):
        return ""
    return (
        "The classes are imbalanced; "
        f"the dummy baseline scores {_format_group_score(best.dummy_baseline)} in {best.metric.label}."
    )


def describe_expected_ranges(groups: list[TrialGroup]) -> str:
    """Describe whether the accuracy of each of `groups` is below, within or above its expected range."""
    clauses: list[str] = []
    for group in groups:
        if group.expected_accuracy_range:
            noun = "range" if clauses else "expected range"
            relation = _compare_to_range(group.score.value, *group.expected_accuracy_range)
            clauses.append(
                f"{group.name} is {relation} its {noun} of {format_expected_range(group.expected_accuracy_range)}"
            )
    return f"{format_list(clauses)}." if clauses else ""


def _compare_to_range(score: float, low: float, high: float) -> str:
    rounded_score = round(score, 3)
    if rounded_score < low:
        return "below"
    return "above" if rounded_score > high else "within"


def format_expected_range(expected_range: tuple[float, float]) -> str:
    low, high = expected_range
    return f"{100 * low:.0f}-{100 * high:.0f}%"


def describe_model_costs(groups: list[TrialGroup], timings: list[Timing]) -> list[str]:
    """Return a sentence on training time, size and throughput for each of the best `MAX_LISTED_NAMES` groups."""
    top_groups = rank_by_test_score(groups)[:MAX_LISTED_NAMES]
    return list(filter(None, (_describe_group_cost(group, timings) for group in groups if group in top_groups)))


def _describe_group_cost(group: TrialGroup, timings: list[Timing]) -> str:
    clauses = []
    if not group.is_evaluation_only:
        fold_clause = f" for {group.data.folds} folds" if group.data.folds else ""
        clauses.append(f"trains in {make_training_time_cell(group).text}{fold_clause}")
    if trained_params := format_trained_params(group):
        clauses.append(f"has {format_param_count(group)} parameters ({trained_params} trained)")
    elif params := format_param_count(group, format_count):
        clauses.append(f"has {params} parameters")
    if fastest := find_highest_throughput(group.filter_timings(timings), Phase.INFERENCE):
        clauses.append(f"predicts {format_number(fastest.samples_per_s.value)} samples/s")
    return f"{group.name} {format_list(clauses)}." if clauses else ""


def build_score_chart(groups: list[TrialGroup]) -> Chart:
    metric = groups[0].metric
    title = capitalize_first_letter(format_score_label(groups[0].data))
    direction = "" if metric.higher_is_better else " (lower is better)"
    chart = Chart(title, "dots", metric.label + direction, percent=get_percent_axis(metric, "x"))
    chart.caption = "Lines are 95% intervals."
    for group in groups:
        chart.add_point(
            group.name,
            group.score,
            group.name,
            group.model,
            expected_range=group.expected_accuracy_range,
            text=_format_group_score(group),
        )
    if any(group.expected_accuracy_range for group in groups):
        chart.caption += " Shading is the expected range: what that model should reach if it is trained well."
    return chart


def summarize_sweep(sweep: Sweep) -> str:
    best = sweep.best
    score = f"{format_score(best.val_score, best.metric)} validation {best.metric.label}"
    tied_groups = sweep.top_groups
    if len(sweep.scored_groups) == 1:
        return f"For {best.name}, only {_format_swept_values(sweep, best)} could be scored, with {score}."
    if len(tied_groups) == 1:
        return (
            f"For {best.name}, {_format_swept_values(sweep, best)} is best, with {score}."
            f"{_describe_boundary_optimum(sweep)}"
        )
    if len(tied_groups) == len(sweep.groups):
        return f"For {best.name}, all {len(tied_groups):,} configurations tie within noise."
    if len(sweep.values_by_field) > 1:
        return f"For {best.name}, {len(tied_groups):,} of {len(sweep.groups):,} configurations tie for best."
    (name,) = sweep.values_by_field
    values = format_list(
        map(
            format_override_value, sort_override_values([group.overrides.get(name, "default") for group in tied_groups])
        )
    )
    return f"For {best.name}, {len(tied_groups):,} values of the {format_field_name(name)} tie for best: {values}."


def describe_tie_breaks(sweeps: list[Sweep]) -> str:
    """Describe which of the tied configurations was selected for test scoring and prediction."""
    selections = [
        f"{_format_swept_values(sweep, sweep.best)} for {sweep.best.name}"
        for sweep in sweeps
        if len(sweep.top_groups) > 1
    ]
    return f"Among the ties, the run selects {format_list(selections)}." if selections else ""


def _format_swept_values(sweep: Sweep, group: TrialGroup) -> str:
    swept = {name: value for name, value in group.overrides.items() if name in sweep.values_by_field}
    return format_overrides(swept).replace(", ", " with ", 1) or "the default"


def _describe_boundary_optimum(sweep: Sweep) -> str:
    """Return a note if the best value of a single numeric hyperparameter is at the boundary of the swept range."""
    (name, values), *others = sweep.values_by_field.items()
    best_value = sweep.best.overrides.get(name)
    is_numeric_range = len(values) > 2 and not others and isinstance(best_value, int | float)
    if is_numeric_range and best_value == values[-1]:
        return " No larger value was tried."
    return " No smaller value was tried." if is_numeric_range and best_value == values[0] != 0 else ""


def build_sensitivity_charts(sweeps: list[Sweep]) -> list[Chart]:
    """Return one chart per swept hyperparameter, in descending order of its effect on the validation score."""
    comparable_sweeps = [sweep for sweep in sweeps if has_same_test_set(sweep.best, sweeps[0].best)][
        :_MAX_SWEEPS_PER_CHART
    ]
    names = dict.fromkeys(name for sweep in comparable_sweeps for name in sweep.values_by_field)
    by_effect = sorted(names, key=lambda name: -max(sweep.compute_sensitivity(name) for sweep in comparable_sweeps))
    return [
        _build_sensitivity_chart(name, [sweep for sweep in comparable_sweeps if name in sweep.values_by_field])
        for name in by_effect
    ]


def _build_sensitivity_chart(name: str, sweeps: list[Sweep]) -> Chart:
    metric = sweeps[0].best.metric
    values = sort_override_values(
        list(dict.fromkeys(value for sweep in sweeps for value in sweep.values_by_field[name]))
    )
    label = f"validation {metric.label}"
    chart = Chart(f"Sensitivity to {format_field_name(name)}", "lines", format_field_name(name), label)
    chart.percent = get_percent_axis(metric, "y")
    chart.ticks = list(map(format_override_value, values))
    chart.caption = "Vertical lines are 95% intervals."
    if any(len(sweep.values_by_field) > 1 for sweep in sweeps):
        chart.caption += " The other hyperparameters are at their best values."
    if any(len(sweep.select_groups_varying(name)) < len(sweep.values_by_field[name]) for sweep in sweeps):
        chart.caption += " A value without a point has no score."
    for sweep in sweeps:
        for group in sweep.select_groups_varying(name):
            chart.add_point(
                group.name, values.index(group.overrides[name]), sweep.compute_val_interval(group), group.model
            )
    return chart


def build_results_section(table: Table, comparisons: list[list[TrialGroup]]) -> Section:
    text = [
        sentence
        for groups in comparisons
        for sentence in _describe_paired_differences(convert_to_primary_metric(groups))
    ]
    return Section("Results", tables=[table], notes=text)


def _describe_paired_differences(groups: list[TrialGroup]) -> list[str]:
    best, *others = rank_by_test_score(groups)
    pairs = [(best, other) for other in others[:_MAX_PAIRED_COMPARISONS]]
    if len(groups) <= _MAX_GROUPS_FOR_ALL_PAIRS:
        pairs += itertools.combinations(others, 2)
    if best.dummy_baseline and not others:
        pairs.append((best, best.dummy_baseline))
    text = []
    if pairs:
        prefix = f"Paired differences in {best.metric.label}, on the same {best.test_sample_count:,} samples:"
        text.append(" ".join([prefix, *itertools.starmap(describe_paired_comparison, pairs)]))
    if best.data.imbalanced:
        text.append(_describe_majority_class(best))
    return text


def _describe_majority_class(group: TrialGroup) -> str:
    _, sample_counts = group.class_counts
    return (
        "The classes are imbalanced: always predicting the majority class, "
        f'"{group.data.classes[sample_counts.argmax()]}", '
        f"scores {sample_counts.max() / sample_counts.sum():.1%}, "
        f"with a balanced accuracy of {1 / (sample_counts > 0).sum():.1%}."
    )


def build_learning_curve_section(groups: list[TrialGroup]) -> Section:
    metric = groups[0].metric
    plotted_groups = [group for group in groups if len(group.trials[0].curve) >= _MIN_CURVE_EPOCHS]
    score_curves = Chart(
        f"Validation {metric.label}", "lines", "epoch", metric.label, percent=get_percent_axis(metric, "y")
    )
    loss_curves = Chart("Loss", "lines", "epoch", "loss")
    loss_curves.caption = (
        "Training loss includes dropout, augmentation and label smoothing, so it can exceed validation loss."
    )
    if resized_labels := [group.label for group in plotted_groups if _uses_progressive_resizing(group)]:
        score_curves.caption = (
            f"The score of {format_list(resized_labels)} may jump when the training resolution increases; "
            "validation uses the full resolution."
        )
    for group in plotted_groups:
        curve = compute_mean_curve(group)
        stride = 1 + len(curve) // _MAX_CURVE_POINTS
        # Step backward from the last epoch, so that it is always plotted.
        for epoch_number in reversed(range(len(curve), 0, -stride)):
            epoch = curve[epoch_number - 1]
            score_curves.add_point(group.label, epoch_number, epoch.val_score, group.model)
            loss_curves.add_point(f"{group.label} validation", epoch_number, epoch.val_loss, group.model)
            loss_curves.add_point(f"{group.label} training", epoch_number, epoch.train_loss, group.model)
    return Section("Learning curves", list(map(describe_model_fit, plotted_groups)), [score_curves, loss_curves])


def _uses_progressive_resizing(group: TrialGroup) -> bool:
    recipe = group.trials[0].recipe
    return recipe is not None and recipe.first_resolution < 1


def describe_model_fit(group: TrialGroup) -> str:
    """Describe how well `group` fits: the diagnosis, the training and validation scores, and a recommendation."""
    losses = [epoch.val_loss for epoch in compute_mean_curve(group)]
    train_score = format_score(group.train_score, group.metric)
    val_score = format_score(group.val_score, group.metric)
    evidence = f"Its {group.metric.label} is {train_score} on training samples and {val_score} on validation."
    best_epoch = losses.index(min(losses)) + 1
    diagnoses = {
        FitDiagnosis.VAL_LOSS_INCREASED: f"overfits: its validation loss rose after epoch {best_epoch}. {evidence}",
        FitDiagnosis.OVERFITS: f"overfits. {evidence} More data or regularization may help.",
        FitDiagnosis.IMPROVING: f"was still improving in its last epoch, so more epochs may help. {evidence}",
        FitDiagnosis.UNDERFITS: f"underfits. {evidence} A larger model or more epochs may help.",
        FitDiagnosis.NO_BETTER_THAN_DUMMY: f"does no better than the dummy baseline. {evidence}",
        FitDiagnosis.GOOD_FIT: f"neither underfits nor overfits. {evidence}",
    }
    return f"{group.label} {diagnoses[classify_fit(group)]}"


def build_fold_section(groups: list[TrialGroup]) -> Section:
    metric = groups[0].metric
    chart = Chart("Score on each held-out fold", "dots", metric.label, percent=get_percent_axis(metric, "x"))
    score_ranges = []
    for group in groups:
        scores = group.fold_scores
        for fold, score in enumerate(scores):
            chart.add_point(group.label, score, f"fold {fold}", group.model)
        score_ranges.append(f"{group.label} {format_score(min(scores), metric)} to {format_score(max(scores), metric)}")
    chart.caption = f"{'; '.join(score_ranges)}."
    return Section("Variation across folds", charts=[chart])


def build_sweep_section(sweeps: list[Sweep]) -> Section:
    if not sweeps:
        return Section("Sweep")
    groups = [group for model_sweep in sweeps for group in model_sweep.groups]
    by_validation = sorted(groups, key=lambda group: (not group.trials, -group.val_ranking_key))
    text = (
        "Each model's configuration was selected by validation score alone. "
        "Another configuration ties with it if its validation score is within the selected one's 95% interval."
    )
    section = Section("Sweep", [text], build_sensitivity_charts(sweeps))
    tables = section.tables if len(groups) <= _MAX_EXPANDED_ROWS else section.collapsed
    tables.append(build_results_table(by_validation, [], [], f"All {len(groups):,} configurations"))
    return section
