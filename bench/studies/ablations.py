"""Ablation studies: the accuracy of AMP and compilation, and the components of the tuned recipe."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from bench.analysis.scores import is_significantly_better
from bench.analysis.stats import Interval
from bench.analysis.throughput import collect_timings
from bench.config.modes import AMP, COMPILE, FP32
from bench.config.specs import Overrides
from bench.reporting.formatting import format_difference_interval, format_list, make_number_cell, make_score_cell
from bench.reporting.recommendations import build_recommendation_table
from bench.reporting.scores import build_score_chart, compute_score_margin
from bench.storage.figures import Cell, Chart, Row, Table
from bench.studies.study import Findings, Study, StudyResults, format_claim_verdict, get_group_label

if TYPE_CHECKING:
    from bench.studies.study import StudyBuilder


PRECISION_MODELS = ("mlp", "cnn")
PRECISION_MODES = (FP32, AMP, COMPILE, COMPILE.with_amp)

_SCHEDULE_FIELDS = ("schedule", "warmup", "hold", "batch_size", "min_steps")
# The recipe fields that each step copies from the model's tuned recipe, by model and step label. The last step equals
# the tuned recipe.
ABLATION_STEPS = {
    "mlp": {
        "+ warm-up and decay": (*_SCHEDULE_FIELDS, "lr"),
        "+ whitening": ("inputs", "damping", "frequencies", "components", "detail_fraction"),
        "+ flips": ("flip",),
        "+ shifts": ("shift",),
        "+ label smoothing": ("label_smoothing",),
        "+ centering": ("centering",),
        "+ Muon": ("optimizer", "muon_on", "muon_lr", "momentum", "weight_decay"),
    },
    "cnn": {
        "+ warm-up and decay": ("schedule", "warmup", "hold"),
        "+ rising resolution": ("first_resolution",),
        "+ Muon": (*_SCHEDULE_FIELDS, "optimizer", "lr", "muon_lr", "momentum", "weight_decay"),
        "+ flips and shifts": ("flip", "shift"),
        "+ label smoothing": ("label_smoothing",),
    },
}
_ABLATION_MODEL_ARGUMENTS: dict[str, Overrides] = {"mlp": {}, "cnn": {"width": 16}}


def add_precision_trials(builder: StudyBuilder) -> None:
    for model in PRECISION_MODELS:
        for mode in PRECISION_MODES:
            # Disable progressive resizing, which would compile the model once per resolution.
            trial = builder.add_trial(model, mode.name, mode=mode.name, first_resolution=1.0)
            builder.plan_builder.add_benchmarks(trial, PRECISION_MODES)


def analyze_precision(study_results: StudyResults) -> Findings:
    rows: list[Row] = []
    scored_groups = []
    differences = {}  # Accuracy minus that of fp32, by group label.
    for group in study_results.groups:
        fp32_group = study_results(group.model, FP32.name)
        fallback = next(iter(group.list_fallbacks()), None)
        row: Row = {"Model": group.model, "Mode": get_group_label(group)}
        rows.append(row)
        if fallback and group is not fp32_group:  # The score comes from a fallback mode.
            row["Status"] = fallback
            continue
        if group.trials:
            scored_groups.append(group)
            row["Test accuracy"] = make_score_cell(group.score, group.metric)
            row["Training time"] = make_number_cell(min(group.seconds_by_hardware.values()), " s")
        if group.trials and group is not fp32_group:
            difference = differences[group.label] = compute_score_margin(group, fp32_group)
            row["Against fp32"] = Cell(format_difference_interval(difference, group.metric), difference.value)
        row["Status"] = None if group.trials else str(group.status)

    changed_labels = [label for label, difference in differences.items() if difference.excludes(0)]
    sentences = [_format_precision_conclusion(len(differences), changed_labels)]
    if changed_labels and len(scored_groups[0].records_by_seed) == 1:
        sentences.append("Scores also vary between seeds, and one seed cannot show by how much: add --seeds 0,1,2.")
    tables = [
        Table.from_rows("", rows, "Training time includes compiling."),
        build_recommendation_table(collect_timings(study_results.results)),
    ]
    return Findings(sentences, [build_score_chart(scored_groups)], list(filter(None, tables)))


def _format_precision_conclusion(compared_count: int, changed_labels: list[str]) -> str:
    if not compared_count:
        return "This machine supports only fp32, so nothing was compared."
    unchanged_count = compared_count - len(changed_labels)
    conclusion = (
        f"The claim {format_claim_verdict(not changed_labels, bool(changed_labels))}. "
        f"Accuracy is within noise of fp32's in {unchanged_count} of {compared_count} trials in other modes"
    )
    return f"{conclusion}; it differs for {format_list(changed_labels)}." if changed_labels else f"{conclusion}."


PRECISION_STUDY = Study(
    "precision",
    "Do AMP and torch.compile cost accuracy?",
    claim="They change the speed of training, and not its result.",
    setup="An MLP and a CNN are trained from the same seed in each mode that the machine supports, and timed in each.",
    add_trials=add_precision_trials,
    analyze=analyze_precision,
    dataset="cifar100",
    epochs=2,
)


def add_recipe_trials(builder: StudyBuilder) -> None:
    for model, steps in ABLATION_STEPS.items():
        tuned_recipe = builder.make_trial(model, "").recipe
        overrides = dict(_ABLATION_MODEL_ARGUMENTS[model])
        for label, fields in {"plain": (), **steps}.items():
            overrides |= {name: getattr(tuned_recipe, name) for name in fields}
            builder.add_trial(model, label, recipe="plain", **overrides)


def analyze_recipe(study_results: StudyResults) -> Findings:
    charts = []
    range_texts = []
    endpoints = []
    sentences = []
    for model, steps in ABLATION_STEPS.items():
        groups = {label: study_results(model, label) for label in ("plain", *steps)}
        chart = Chart(f"{model}: each row adds to the one above", "bars", "test accuracy", percent="x")
        for label, group in groups.items():
            chart.add_point(model, group.score, label, text=f"{group.score.value:.1%}")
        improvements = dict(
            zip(
                steps, (compute_score_margin(new, old) for old, new in itertools.pairwise(groups.values())), strict=True
            )
        )
        first, *_, last = groups.values()
        endpoints.append((first, last))
        name = f"the narrow {model}" if _ABLATION_MODEL_ARGUMENTS[model] else model
        range_texts.append(f"{name} from {first.score.value:.1%} to {last.score.value:.1%}")
        effects = [
            _format_component_effect(step.removeprefix("+ "), improvement) for step, improvement in improvements.items()
        ]
        sentences.append(f"For {model}, in points: {'; '.join(effects)}.")
        charts.append(chart)
    outcome = format_claim_verdict(
        all(is_significantly_better(last, first) for first, last in endpoints),
        any(is_significantly_better(first, last) for first, last in endpoints),
    )
    conclusion = f"The claim {outcome}. The recipe alone takes {' and '.join(range_texts)}."
    return Findings([conclusion, *sentences], charts)


def _format_component_effect(component: str, improvement: Interval) -> str:
    text = f"{component} {100 * improvement.value:+.1f}"
    return text if improvement.excludes(0) else f"{text} (within noise)"


RECIPE_STUDY = Study(
    "recipe",
    "How much accuracy comes from the training recipe?",
    claim="The same model scores higher with the tuned recipe than with the usual script.",
    setup="Starting from plain Adam, each trial adds one component of the tuned recipe to the previous trial.",
    notes=(
        "A component's effect depends on the order of the steps. The CNN has a third of its usual width, which "
        "keeps the study short; a model that small gains less from augmentation.",
    ),
    add_trials=add_recipe_trials,
    analyze=analyze_recipe,
    dataset="cifar100",
)
