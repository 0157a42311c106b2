"""The sections on prediction errors: per-class accuracy, confusions, calibration and residuals."""

import base64
import io
import itertools
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from bench.analysis.diagnostics import (
    compute_calibration_bins,
    compute_class_accuracy,
    compute_expected_calibration_error,
    compute_perturbed_accuracy,
    find_confusion_examples,
    list_confusions,
)
from bench.analysis.scores import TrialGroup
from bench.reporting.formatting import PERTURBATION_LABELS, format_class_label, format_list, make_score_cell
from bench.reporting.overview import Gallery, ImageSet, Section
from bench.storage.data_info import DatasetType
from bench.storage.figures import Cell, Chart, Row, Table
from bench.storage.migrations import read_thumbnails
from bench.tasks import ACCURACY

_MAX_GALLERY_CONFUSIONS = 6

_MAX_CLASS_BARS = 20
_MAX_CLASS_ROWS = 1000
_TARGET_CONFUSION_ROWS = 16
_MIN_SAMPLES_PER_BIN = 10
_MIN_CALIBRATION_BINS = 3
_MAX_GALLERIES = 2
_MAX_SCATTER_POINTS = 400


def build_confusion_gallery(group: TrialGroup, run_directory: Path) -> Gallery | None:
    """Return the gallery for `group`, or None if samples/ in `run_directory` is missing or corrupt."""
    thumbnails = read_thumbnails(run_directory, group.trials[0].name)
    names = [format_class_label(group.data, name) for name in group.data.classes]
    examples = find_confusion_examples(group, run_directory, allowed_rows=np.array(list(thumbnails)))
    image_sets = [
        ImageSet(
            f"{names[confusion.true_label]} predicted as {names[confusion.predicted_label]}",
            f"{confusion.error_count:,} of {confusion.class_size:,}",
            [_encode_png(thumbnails[row]) for row in rows],
        )
        for confusion, rows in examples.items()
        if rows
    ]
    is_complete = all(list(examples.values())[:_MAX_GALLERY_CONFUSIONS])
    title = f"{'Top' if is_complete else 'Some top'} confusions of {group.label}"
    return Gallery(title, image_sets[:_MAX_GALLERY_CONFUSIONS]) if image_sets else None


def _encode_png(pixels: np.ndarray) -> str:
    is_grayscale = pixels.shape[2] == 1
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if is_grayscale else pixels).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def build_class_error_section(groups: list[TrialGroup], run_directories: dict[str, Path]) -> Section:
    """Return the per-class error section. `run_directories` maps each run name to its directory."""
    section = Section("Error analysis")
    confusion_table = _build_confusion_table(groups)
    if not confusion_table.rows:
        return section
    labels_by_category = _sort_classes_by_accuracy(groups)
    labels = itertools.chain.from_iterable(labels_by_category.values())
    rows = [_make_class_row(groups, label) for label in itertools.islice(labels, _MAX_CLASS_ROWS)]
    section.charts = [_build_class_chart(groups, labels_by_category)]
    section.tables = [confusion_table]
    section.collapsed = [Table.from_rows("Per-class accuracy", rows)]
    if groups[0].data.kind is DatasetType.IMAGES:
        section.galleries = [
            examples
            for group in groups[:_MAX_GALLERIES]
            if (examples := build_confusion_gallery(group, run_directories[group.run]))
        ]
    return section


def _build_class_chart(groups: list[TrialGroup], labels_by_category: dict[str, list[int]]) -> Chart:
    info = groups[0].data
    chart = Chart(f"Accuracy by {'superclass' if info.superclasses else 'class'}", "dots", "accuracy", percent="x")
    for category in reversed(list(labels_by_category)[:_MAX_CLASS_BARS]):
        for group in groups:
            chart.add_point(
                group.label,
                compute_class_accuracy(group, labels_by_category[category]),
                format_class_label(info, category),
                group.model,
            )
    if len(labels_by_category) > _MAX_CLASS_BARS:
        chart.caption = f"The {_MAX_CLASS_BARS} hardest of {len(labels_by_category)}."
    return chart


def _sort_classes_by_accuracy(groups: list[TrialGroup]) -> dict[str, list[int]]:
    """Map each superclass (or class, if there are none) to its labels with test samples, lowest accuracy first."""
    info = groups[0].data
    _, sample_counts = groups[0].class_counts
    labels_by_category = defaultdict(list)
    for label, name in enumerate(info.classes):
        if sample_counts[label]:
            labels_by_category[info.superclasses.get(name, name)].append(label)

    def compute_mean_accuracy(category: str) -> float:
        return statistics.fmean(compute_class_accuracy(group, labels_by_category[category]).value for group in groups)

    return {
        category: labels_by_category[category] for category in sorted(labels_by_category, key=compute_mean_accuracy)
    }


def _make_class_row(groups: list[TrialGroup], label: int) -> Row:
    info = groups[0].data
    name = info.classes[label]
    row: Row = {
        "Class": format_class_label(info, name),
        "Superclass": format_class_label(info, info.superclasses.get(name, "")),
    }
    return row | {group.label: make_score_cell(compute_class_accuracy(group, [label]), ACCURACY) for group in groups}


def _build_confusion_table(groups: list[TrialGroup]) -> Table:
    info = groups[0].data
    names = [format_class_label(info, name) for name in info.classes]
    rows_per_group = max(_TARGET_CONFUSION_ROWS // len(groups), 3)
    rows: list[Row] = []
    for group in groups:
        for confusion in list_confusions(group)[:rows_per_group]:
            class_cells = {
                "True class": names[confusion.true_label],
                "Predicted class": names[confusion.predicted_label],
            }
            rows.append(
                {
                    "Model": group.label,
                    **class_cells,
                    "Samples": Cell(f"{confusion.error_count} of {confusion.class_size}", confusion.error_count),
                }
            )
    has_multiple = {"fold": info.folds, "seed": any(len(group.records_by_seed) > 1 for group in groups)}
    repeated_units = [noun for noun, applies in has_multiple.items() if applies]
    return Table.from_rows(
        "Most frequent confusions",
        rows,
        f"Computed on the first {format_list(repeated_units)} only." if repeated_units else "",
    )


def build_robustness_section(groups: list[TrialGroup]) -> Section:
    perturbation_chart = Chart("Accuracy on perturbed test images", "dots", "accuracy", percent="x")
    measured_groups = [group for group in groups if all(record.test.perturbed_scores for record in group.trials)]
    for group in measured_groups:
        test = group.trials[0].test
        for perturbation in test.perturbed_scores or {}:
            perturbation_chart.add_point(
                group.label,
                compute_perturbed_accuracy(group, perturbation),
                PERTURBATION_LABELS[perturbation],
                group.model,
            )
        if test.perturbed_scores and test.perturbed_samples != test.samples:
            perturbation_chart.caption = f"On {test.perturbed_samples:,} of the {test.samples:,} test images."
    unmeasured_labels = [
        group.label for group in groups if group not in measured_groups and group.data.kind is DatasetType.IMAGES
    ]
    notes = (
        [f"Robustness was not measured for {format_list(unmeasured_labels)}; --measure robustness adds it."]
        if unmeasured_labels
        else []
    )
    calibration_chart = _build_calibration_chart(groups)
    if len(calibration_chart.points) < _MIN_CALIBRATION_BINS * len(groups):
        return Section("Robustness", charts=[perturbation_chart], notes=notes)
    title = "Robustness and calibration" if perturbation_chart.points else "Calibration"
    return Section(title, charts=[perturbation_chart, calibration_chart], notes=notes)


def _build_calibration_chart(groups: list[TrialGroup]) -> Chart:
    chart = Chart("Calibration", "lines", "confidence", "accuracy", percent="xy", diagonal=True)
    ece_texts = []
    for group in groups:
        bins = compute_calibration_bins(group)
        min_samples = min(_MIN_SAMPLES_PER_BIN, max(confidence_bin.sample_count for confidence_bin in bins))
        for confidence_bin in bins:
            if confidence_bin.sample_count >= min_samples:
                chart.add_point(group.label, confidence_bin.confidence, confidence_bin.accuracy, group.model)
        ece_texts.append(f"{group.label} {compute_expected_calibration_error(bins):.1%}")
    chart.caption = (
        f"Expected calibration error: {', '.join(ece_texts)}. "
        "Above the diagonal, a model's accuracy exceeds its confidence."
    )
    if any(group.trials[0].temperature for group in groups):
        chart.caption += " Each network's logits are divided by a temperature, fitted on validation."
    return chart


def build_residuals_section(groups: list[TrialGroup]) -> Section:
    info = groups[0].data
    target_label = f"log {info.target}" if info.log_target else info.target or "target"
    chart = Chart(
        "Predicted against true values", "scatter", f"true {target_label}", f"predicted {target_label}", diagonal=True
    )
    chart.caption = "A sample of the held-out rows."
    for group in groups:
        folds = group.records_by_seed[0]
        for test in (record.test for record in folds):
            pairs = zip(test.true or [], test.predicted or [], strict=True)
            for true, predicted in itertools.islice(pairs, _MAX_SCATTER_POINTS // len(folds)):
                chart.add_point(group.label, true, predicted, group.model)
    return Section("Predictions", charts=[chart])
