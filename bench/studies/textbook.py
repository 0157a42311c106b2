"""MLP experiments from Dive into Deep Learning: activations, dropout and initialization."""

from __future__ import annotations

import statistics
from dataclasses import replace
from typing import TYPE_CHECKING

from bench.analysis import stats
from bench.analysis.scores import TrialGroup, is_significantly_better
from bench.reporting.formatting import format_list, format_number
from bench.reporting.scores import build_score_chart, describe_paired_comparison
from bench.storage.figures import Chart
from bench.studies.study import (
    Findings,
    MissingResultError,
    Study,
    StudyResults,
    format_claim_verdict,
    format_textbook_citation,
)

if TYPE_CHECKING:
    from bench.studies.study import StudyBuilder

ACTIVATION_NAMES = ("relu", "sigmoid", "tanh", "none")
DROPOUT_RATES = (0.0, 0.2, 0.5, 0.7)
INIT_SCHEMES = {"N(0, 0.01²)": "normal", "Xavier": "xavier", "He": "he"}
HIDDEN_LAYER_COUNT = 12


def add_activation_trials(builder: StudyBuilder) -> None:
    for name in ACTIVATION_NAMES:
        trial = builder.add_trial("mlp-256", name, activation=name)
    builder.add_trial("linear", "one layer", **vars(trial.recipe))


def analyze_activations(study_results: StudyResults) -> Findings:
    groups = {name: study_results("mlp-256", name) for name in ACTIVATION_NAMES}
    linear = study_results("linear", "one layer")
    outcome = format_claim_verdict(
        is_significantly_better(groups["relu"], groups["none"]) and not is_significantly_better(groups["none"], linear),
        is_significantly_better(groups["none"], linear),
    )
    conclusion = (
        f"The claim {outcome}. Without an activation the MLP scores {groups['none'].score.value:.1%}, a linear model "
        f"{linear.score.value:.1%}, and the MLP with ReLU {groups['relu'].score.value:.1%}."
    )
    pairs = [(groups["none"], linear), *((groups["relu"], groups[name]) for name in ACTIVATION_NAMES[1:])]
    chart = build_score_chart([*groups.values(), linear])
    return Findings([conclusion, *(describe_paired_comparison(*pair) for pair in pairs)], [chart])


def add_dropout_trials(builder: StudyBuilder) -> None:
    for rate in DROPOUT_RATES:  # All other regularization is disabled.
        builder.add_trial(
            "mlp-dropout",
            f"dropout {rate}",
            first_dropout=rate,
            dropout=rate,
            weight_decay=0.0,
            label_smoothing=0.0,
            flip=False,
            shift=0,
            keep="last",
        )


def _compute_generalization_gap(group: TrialGroup) -> stats.Interval:
    train_accuracy = stats.compute_wilson_interval(group.train_score, group.trials[0].test.train_samples)
    return stats.compute_independent_difference(train_accuracy, group.score)


def analyze_dropout(study_results: StudyResults) -> Findings:
    groups = {rate: study_results("mlp-dropout", f"dropout {rate}") for rate in DROPOUT_RATES}
    accuracy_chart = Chart("Training and test accuracy", "lines", "dropout probability", "accuracy", percent="y")
    gap_chart = Chart("Training minus test accuracy", "lines", "dropout probability", "difference", percent="y")
    for rate, group in groups.items():
        accuracy_chart.add_point("test", rate, group.score, group.model)
        accuracy_chart.add_point("training", rate, group.train_score, group.model)
        gap_chart.add_point(group.model, rate, _compute_generalization_gap(group))
    gap_without_dropout = _compute_generalization_gap(groups[0.0])
    gap_with_dropout = _compute_generalization_gap(groups[0.5])
    gap_reduction = stats.compute_independent_difference(gap_without_dropout, gap_with_dropout)
    conclusion = (
        f"The claim {format_claim_verdict(gap_reduction.low > 0, gap_reduction.high < 0)}. "
        f"A dropout probability of 0.5 takes the difference between training and test accuracy "
        f"from {100 * gap_without_dropout.value:.1f} to {100 * gap_with_dropout.value:.1f} points."
    )
    return Findings(
        [conclusion, *(describe_paired_comparison(groups[0.0], groups[rate]) for rate in DROPOUT_RATES[1:])],
        [accuracy_chart, gap_chart],
    )


def add_initialization_trials(builder: StudyBuilder) -> None:
    for label, scheme in INIT_SCHEMES.items():
        trial = builder.make_trial(
            "mlp-256",
            label,
            depth=HIDDEN_LAYER_COUNT,
            init=scheme,
            optimizer="sgd",
            lr=0.03,
            momentum=0.9,
            weight_decay=0.0,
        )
        builder.plan_builder.add_trials(replace(trial, probe_layers=True))


def analyze_initialization(study_results: StudyResults) -> Findings:
    charts = {
        signal: Chart(f"{signal.capitalize()} magnitude before training", "lines", "layer", "root mean square", log="y")
        for signal in ("gradient", "activation")
    }
    gradient_ratios = {}
    sentences = []
    for label in INIT_SCHEMES:
        group = study_results.find_group("mlp-256", label)  # Diverged trials also have a layer probe.
        probes = [record.layer_probe for record in group.records if record.layer_probe] if group else []
        if not (group and probes):
            status = group.status if group else "not trained"
            raise MissingResultError(f"mlp-256 with {label} initialization has no layer statistics (status: {status})")
        probes_by_layer = list(zip(*probes, strict=True))
        magnitudes = {
            "activation": [statistics.fmean(probe.activation for probe in layer) for layer in probes_by_layer],
            "gradient": [statistics.fmean(probe.gradient for probe in layer) for layer in probes_by_layer],
        }
        for signal, chart in charts.items():
            for layer, magnitude in enumerate(magnitudes[signal][:HIDDEN_LAYER_COUNT], 1):
                chart.add_point(label, layer, magnitude)
        gradient_ratios[label] = magnitudes["gradient"][0] / magnitudes["gradient"][HIDDEN_LAYER_COUNT - 1]
        outcome = f"scores {group.score.value:.1%}" if group.trials else str(group.status)
        activation_ratio = magnitudes["activation"][HIDDEN_LAYER_COUNT - 1] / magnitudes["activation"][0]
        sentences.append(
            f"{label}: activations change by a factor of {format_number(activation_ratio, 2)}; trained with "
            f"SGD, it {outcome}."
        )
    is_stable = {label: 0.1 < factor < 10 for label, factor in gradient_ratios.items()}
    factors = format_list(f"{format_number(factor, 2)} with {label}" for label, factor in gradient_ratios.items())
    is_supported = is_stable["He"] and not all(is_stable.values())
    conclusion = (
        f"The claim {format_claim_verdict(is_supported, not is_supported)}. "
        f"From the last layer back to the first, the gradient is multiplied by {factors}."
    )
    return Findings([conclusion, *sentences], list(charts.values()))


ACTIVATIONS_STUDY = Study(
    "activations",
    "Does an MLP need an activation function?",
    claim="Without one, its layers collapse into one linear map, and it scores as a linear model does.",
    setup="A one-hidden-layer MLP with ReLU, sigmoid, tanh or no activation is compared with a linear model.",
    source=format_textbook_citation("Multilayer Perceptrons"),
    notes=("All five have the tuned recipe of mlp-256.",),
    add_trials=add_activation_trials,
    analyze=analyze_activations,
    dataset="fashion-mnist",
)
DROPOUT_STUDY = Study(
    "dropout",
    "Does dropout reduce overfitting?",
    claim="Dropout narrows the difference between training and test accuracy.",
    setup="An MLP with two hidden layers is trained with four dropout probabilities, and no other regularization.",
    source=format_textbook_citation("Dropout"),
    notes=("Both layers have the same probability. The final weights are evaluated with dropout off.",),
    add_trials=add_dropout_trials,
    analyze=analyze_dropout,
    dataset="fashion-mnist",
    epochs=15,
)
INITIALIZATION_STUDY = Study(
    "initialisation",
    "Does the initialization make gradients vanish?",
    claim="In a deep ReLU network, He initialization preserves the gradient's scale; with smaller weights it vanishes.",
    setup=(
        f"An MLP of {HIDDEN_LAYER_COUNT} hidden layers gets its weights from N(0, 0.01²), Xavier or He initialization."
    ),
    source=format_textbook_citation("Numerical Stability and Initialization"),
    notes=(
        "Each layer has 256 ReLU units. Magnitudes are those of each layer's output and of the loss gradient there, "
        "on one batch before training.",
    ),
    add_trials=add_initialization_trials,
    analyze=analyze_initialization,
    dataset="digits",
)
