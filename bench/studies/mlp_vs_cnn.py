"""Studies that compare the MLP with the CNN: permuted pixels, shifted images and matched budgets."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bench.analysis import stats
from bench.analysis.diagnostics import compute_perturbed_accuracy
from bench.analysis.scores import TrialGroup, is_significantly_better
from bench.modeling.reparameterization import count_detail_epochs
from bench.reporting.formatting import (
    PERTURBATION_LABELS,
    format_count,
    format_difference_interval,
    format_list,
    make_score_cell,
)
from bench.reporting.scores import compute_score_margin, describe_paired_comparison
from bench.runner.plan import ModelStatsWorker
from bench.storage.figures import Cell, Chart, Row, Table
from bench.storage.records import ModelStats, Perturbation, TrialResult
from bench.studies.study import Findings, Study, StudyResults, format_claim_verdict, format_textbook_citation
from bench.tasks import ACCURACY

if TYPE_CHECKING:
    from bench.studies.study import StudyBuilder


SPATIAL_STUDY_MODELS = ("mlp", "cnn")
_MAX_TRANSLATION = Perturbation.TRANSLATE_4
_SHIFT_PERTURBATIONS = (
    Perturbation.TRANSLATE_1,
    Perturbation.TRANSLATE_2,
    _MAX_TRANSLATION,
    Perturbation.GAUSSIAN_NOISE,
    Perturbation.HALF_CONTRAST,
)

CNN_WIDTHS = {"small": 12, "medium": 24, "large": 48}
BUDGET_TYPES = ("trained parameters", "FLOPs", "seconds")
_MLP_WIDTHS = range(2, 4096)
_EPOCH_COUNTS = range(1, 100_000)
# The dropout and hidden width of the reference MLP. A narrower MLP gets proportionally less dropout, because it
# underfits at 0.3.
_REFERENCE_DROPOUT, _REFERENCE_WIDTH = 0.3, 1024


def add_permuted_pixels_trials(builder: StudyBuilder) -> None:
    from bench.studies.study import create_permuted_dataset

    permuted = builder.plan_builder.add_dataset(create_permuted_dataset(builder.image_dataset))
    # Disable augmentation, low-pass filtering and resizing, which all depend on pixel adjacency.
    for model in SPATIAL_STUDY_MODELS:
        for label, data in (("original", builder.image_dataset.info), ("permuted", permuted)):
            builder.add_trial(model, label, data, flip=False, shift=0, frequencies=0, first_resolution=1.0)


def analyze_permuted_pixels(study_results: StudyResults) -> Findings:
    chart = Chart("Test accuracy", "bars", "accuracy", percent="x")
    for model in SPATIAL_STUDY_MODELS:
        for label in ("original", "permuted"):
            score = study_results(model, label).score
            chart.add_point(model, score, f"{model}, {label}", text=f"{score.value:.1%}")
    before, after = (_compute_cnn_lead(study_results, label) for label in ("original", "permuted"))
    lead_reduction = stats.compute_independent_difference(before, after)
    outcome = format_claim_verdict(
        before.low > 0 and lead_reduction.low > 0, lead_reduction.high < 0 or before.high < 0
    )
    conclusion = (
        f"The claim {outcome}. "
        f"Permuting the pixels takes the CNN's lead from {100 * before.value:.1f} to {100 * after.value:.1f} points."
    )
    effects = [
        describe_paired_comparison(study_results(model, "original"), study_results(model, "permuted"))
        for model in SPATIAL_STUDY_MODELS
    ]
    return Findings(
        [conclusion, f"The lead shrinks by {format_difference_interval(lead_reduction, ACCURACY)}.", *effects], [chart]
    )


def _compute_cnn_lead(study_results: StudyResults, label: str) -> stats.Interval:
    return compute_score_margin(study_results("cnn", label), study_results("mlp", label))


def add_shift_trials(builder: StudyBuilder) -> None:
    for model in SPATIAL_STUDY_MODELS:
        builder.add_trial(model, "not augmented", flip=False, shift=0)
        builder.add_trial(model, "augmented", shift=max(min(builder.image_dataset.info.input_shape[1:]) // 8, 1))


def compute_retained_accuracy(group: TrialGroup, perturbation: Perturbation) -> stats.Interval:
    """Return the accuracy of `group` under `perturbation` as a fraction of its unperturbed accuracy."""
    clean_accuracy = compute_perturbed_accuracy(group, Perturbation.NONE).value or 1
    return stats.Interval(*(bound / clean_accuracy for bound in compute_perturbed_accuracy(group, perturbation)))


def compare_retained_accuracy(first: TrialGroup, second: TrialGroup, perturbation: Perturbation) -> tuple[bool, bool]:
    """Return whether `first` retains significantly more accuracy than `second`, and whether significantly less."""
    difference = stats.compute_independent_difference(
        compute_retained_accuracy(first, perturbation), compute_retained_accuracy(second, perturbation)
    )
    return difference.low > 0, difference.high < 0


def format_retained_accuracy(first: TrialGroup, second: TrialGroup, perturbation: Perturbation) -> str:
    noise_note = "" if any(compare_retained_accuracy(first, second, perturbation)) else ", which is within noise"
    first_value, second_value = (compute_retained_accuracy(group, perturbation).value for group in (first, second))
    return (
        f"{PERTURBATION_LABELS[perturbation].capitalize()}: {first.label} retains {first_value:.0%} of its accuracy "
        f"and {second.label} {second_value:.0%}{noise_note}."
    )


def analyze_shift(study_results: StudyResults) -> Findings:
    mlp, cnn = (study_results(model, "not augmented") for model in SPATIAL_STUDY_MODELS)
    retention_chart = Chart(
        "Retained accuracy, without augmentation", "dots", "fraction of unperturbed accuracy", percent="x"
    )
    charts = [retention_chart]
    sentences = [format_retained_accuracy(cnn, mlp, perturbation) for perturbation in _SHIFT_PERTURBATIONS[3:]]
    for model in SPATIAL_STUDY_MODELS:
        chart = Chart(f"Accuracy of {model}", "dots", "accuracy", percent="x")
        unaugmented = study_results(model, "not augmented")
        augmented = study_results(model, "augmented")
        for perturbation in _SHIFT_PERTURBATIONS:
            retention_chart.add_point(
                model, compute_retained_accuracy(unaugmented, perturbation), PERTURBATION_LABELS[perturbation]
            )
        for group in (unaugmented, augmented):
            for perturbation in (Perturbation.NONE, *_SHIFT_PERTURBATIONS):
                chart.add_point(
                    group.label,
                    compute_perturbed_accuracy(group, perturbation),
                    PERTURBATION_LABELS[perturbation],
                    model,
                )
        charts.append(chart)
        sentences.append(format_retained_accuracy(augmented, unaugmented, _MAX_TRANSLATION))
    conclusion = (
        f"The claim {format_claim_verdict(*compare_retained_accuracy(cnn, mlp, _MAX_TRANSLATION))}. "
        f"With the images shifted by 4 pixels, the CNN retains "
        f"{compute_retained_accuracy(cnn, _MAX_TRANSLATION).value:.0%} of its accuracy "
        f"and the MLP {compute_retained_accuracy(mlp, _MAX_TRANSLATION).value:.0%}."
    )
    return Findings([conclusion, *sentences], charts)


PERMUTED_PIXELS_STUDY = Study(
    "permuted-pixels",
    "How much of the CNN's lead is spatial structure?",
    claim="A CNN beats an MLP because it exploits pixel adjacency.",
    setup="Both are trained on the original images, and again with every image's pixels in one fixed random order.",
    notes=(
        "Augmentation, the MLP's cosine transform and the CNN's progressive resizing are off in all four trials, "
        "because they depend on pixel adjacency.",
    ),
    add_trials=add_permuted_pixels_trials,
    analyze=analyze_permuted_pixels,
    dataset="cifar100",
    epochs=3,
)
SHIFT_STUDY = Study(
    "shift",
    "Which model is more robust to covariate shift?",
    claim="When the test images are translated, a CNN retains more of its accuracy than an MLP.",
    setup="Both are trained with and without augmentation, and tested on shifted, noisy and low-contrast images.",
    source=format_textbook_citation("Environment and Distribution Shift"),
    notes=(
        "Test images are translated diagonally, get Gaussian noise with a standard deviation of 0.1, or have half the "
        "contrast. Augmentation is translation by up to an eighth of the side, and flips where the dataset allows "
        "them; it includes neither noise nor contrast.",
    ),
    add_trials=add_shift_trials,
    analyze=analyze_shift,
    dataset="cifar100",
    epochs=3,
    measure=("accuracy", "robustness"),
)


def add_matched_trials(builder: StudyBuilder) -> None:
    from bench.recipes.resolution import count_trained_params

    with ModelStatsWorker(builder.options.timeout) as stats_worker:

        def compute_cost(model: str, width: int, budget: str) -> int:
            trial = builder.make_trial(model, "", width=width)
            model_stats = stats_worker.get_model_stats(builder.plan_builder.get_model_instance(trial))
            return _get_model_cost(
                replace(model_stats, trained_params=count_trained_params(model_stats, trial.recipe)), budget
            )

        for size_label, width in CNN_WIDTHS.items():
            builder.add_trial("cnn", size_label, width=width)
            for budget in BUDGET_TYPES[:2]:
                mlp_width = _find_closest_by_cost(
                    _MLP_WIDTHS, compute_cost("cnn", width, budget), partial(compute_cost, "mlp", budget=budget)
                )
                dropout = round(_REFERENCE_DROPOUT * min(mlp_width / _REFERENCE_WIDTH, 1), 2)
                builder.add_trial("mlp", f"{size_label} equal {budget}", width=mlp_width, dropout=dropout)


def add_equal_time_trials(builder: StudyBuilder, study_results: StudyResults) -> None:
    for size_label in CNN_WIDTHS:
        # Use the times of the first seed, so that adding seeds later does not change these trial groups.
        cnn = study_results("cnn", size_label).trials[0]
        mlp = study_results("mlp", f"{size_label} equal FLOPs").trials[0]
        epochs = find_epoch_count_for_budget(mlp, cnn.train_seconds)
        arguments = study_results.results.sizes[mlp.network].arguments
        builder.add_trial("mlp", f"{size_label} equal seconds", epochs=epochs, **arguments)


def find_epoch_count_for_budget(trial: TrialResult, budget_seconds: float) -> int:
    """Return the epoch count at which the training time of `trial` is closest to `budget_seconds`."""
    recipe = trial.recipe
    assert recipe is not None
    # The first epoch includes the setup time, and the last epochs are slower because they use unfiltered images.
    durations = np.diff([epoch.seconds for epoch in trial.curve]).tolist() or [trial.curve[0].seconds]
    coarse_seconds, detail_seconds = durations[0], durations[-1]

    def estimate_seconds(epoch_count: int) -> float:
        detail_count = count_detail_epochs(replace(recipe, epochs=epoch_count))
        return (epoch_count - detail_count) * coarse_seconds + detail_count * detail_seconds

    target_seconds = budget_seconds - trial.train_seconds + estimate_seconds(len(trial.curve))
    return _find_closest_by_cost(_EPOCH_COUNTS, target_seconds, estimate_seconds)


def _find_closest_by_cost(candidates: range, target: float, get_cost: Callable[[int], float]) -> int:
    """Return the candidate whose cost is closest to `target`. `get_cost` must increase along `candidates`."""
    upper_index = bisect.bisect_left(candidates, target, 1, len(candidates) - 1, key=get_cost)
    return min(candidates[upper_index - 1 : upper_index + 1], key=lambda candidate: abs(get_cost(candidate) - target))


def _get_model_cost(model_stats: ModelStats, budget: str) -> int:
    return (model_stats.flops if budget == "FLOPs" else model_stats.trained_params) or 0


def _make_cost_cell(group: TrialGroup, budget: str) -> Cell:
    if budget == "seconds":
        seconds = min(group.seconds_by_hardware.values())
        return Cell(f"{seconds:.1f}", seconds)
    assert group.model_stats is not None
    cost = float(_get_model_cost(group.model_stats, budget))
    return Cell(format_count(cost), cost)


def analyze_matched(study_results: StudyResults) -> Findings:
    charts = []
    sentences = []
    rows: list[Row] = []
    wins = losses = 0
    for budget in BUDGET_TYPES:
        chart = Chart(f"At equal {budget}", "lines", budget, "test accuracy", log="x", percent="y")
        pairs = [
            (study_results("mlp", f"{size_label} equal {budget}"), study_results("cnn", size_label))
            for size_label in CNN_WIDTHS
        ]
        for mlp, cnn in pairs:
            row: Row = {"Equal": budget}
            for group in (mlp, cnn):
                cost_cell = _make_cost_cell(group, budget)
                chart.add_point(group.model, cost_cell.value or 0.0, group.score)
                row[f"{group.model} cost"] = cost_cell
                row[f"{group.model} score"] = make_score_cell(group.score, group.metric)
            difference = compute_score_margin(cnn, mlp)
            rows.append(
                row | {"cnn's lead": Cell(format_difference_interval(difference, cnn.metric), difference.value)}
            )
        budget_wins = sum(is_significantly_better(cnn, mlp) for mlp, cnn in pairs)
        budget_losses = sum(is_significantly_better(mlp, cnn) for mlp, cnn in pairs)
        differences_text = format_list(f"{100 * compute_score_margin(cnn, mlp).value:+.1f}" for mlp, cnn in pairs)
        sentences.append(f"At equal {budget}, the CNN's lead from small to large is {differences_text} points.")
        charts.append(chart)
        wins += budget_wins
        losses += budget_losses
    conclusion = (
        f"The claim {format_claim_verdict(wins == len(rows), losses > 0)}. "
        f"The CNN beats the MLP in {wins} of {len(rows)} pairs with an equal budget."
    )
    return Findings([conclusion, *sentences], charts, [Table.from_rows("", rows)])


MATCHED_STUDY = Study(
    "matched",
    "Does the CNN still win at an equal budget?",
    claim="A CNN beats an MLP with the same trained parameters, the same FLOPs or the same training time.",
    setup="The CNN is trained at three widths, and each is paired with an MLP that matches it in one of those.",
    notes=(
        "The MLP's width is chosen to match the trained parameters, and then the forward FLOPs; the FLOP-matched MLP "
        "is then trained for the number of epochs that matches the CNN's measured training time.",
        "Both use their tuned recipes, which were tuned at the default widths; a narrower MLP has less dropout.",
    ),
    add_trials=add_matched_trials,
    analyze=analyze_matched,
    dataset="cifar100",
    epochs=3,
    add_follow_up_trials=add_equal_time_trials,
)
