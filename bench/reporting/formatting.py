"""Formatting numbers, intervals and labels for the page and the terminal."""

import math
from collections.abc import Iterable
from decimal import Decimal

from bench.analysis.labels import format_model_label
from bench.analysis.scores import TrialGroup
from bench.analysis.stats import Interval
from bench.analysis.throughput import Timing
from bench.config.modes import FP32, MODES
from bench.config.specs import Phase
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.figures import Axes, Cell
from bench.storage.records import ModelStats, Perturbation
from bench.tasks import Metric

_SI_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3}

MAX_LISTED_NAMES = 4  # The maximum number of names that one sentence lists.
PHASE_LABELS = {Phase.TRAIN: "training", Phase.INFERENCE: "inference"}
PERTURBATION_LABELS = {
    Perturbation.NONE: "unchanged",
    Perturbation.TRANSLATE_1: "moved 1 px",
    Perturbation.TRANSLATE_2: "moved 2 px",
    Perturbation.TRANSLATE_4: "moved 4 px",
    Perturbation.HFLIP: "flipped",
    Perturbation.ROTATE_15: "rotated 15°",
    Perturbation.ROTATE_90: "rotated 90°",
    Perturbation.GAUSSIAN_NOISE: "noise 0.1",
    Perturbation.HALF_CONTRAST: "half contrast",
}


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant figures, in fixed-point notation for magnitudes in [1e-4, 1e12)."""
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits - 1}g}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    return f"{value:,.{decimals}f}"


def format_count(value: float) -> str:
    for prefix, scale in _SI_PREFIXES.items():
        if value >= scale:
            return format_number(value / scale) + prefix
    return f"{value:g}"


def format_flops(stats: ModelStats) -> str:
    return ("over " if stats.uncounted else "") + format_count(stats.flops or 0)


def pluralize(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    if seconds < 1000:
        return f"{format_number(seconds)} s"
    return f"{format_number(seconds / 60)} min" if seconds < 10_000 else f"{format_number(seconds / 3600)} h"


def format_speedup(speedup: float) -> str:
    """Format a throughput ratio as a percentage, or as a factor if `speedup` is at least 2."""
    if speedup >= 2:
        return f"{speedup:.1f}x as fast"
    return f"{abs(speedup - 1):.0%} {'faster' if speedup > 1 else 'slower'}"


def format_score(value: float | None, metric: Metric) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if metric.is_percentage else format_number(value)


def format_score_interval(interval: Interval, metric: Metric) -> str:
    return f"{format_score(interval.low, metric)} to {format_score(interval.high, metric)}"


def compute_rounded_difference(first: float, second: float, metric: Metric) -> float:
    """Return `first - second`, computed after rounding both scores to their displayed precision."""
    rounded_scores = [
        Decimal(format_score(score, metric).replace(",", "").removesuffix("%")) for score in (first, second)
    ]
    least_precise = max(rounded_scores, key=lambda score: score.as_tuple().exponent)
    return float((rounded_scores[0] - rounded_scores[1]).quantize(least_precise)) / (100 if metric.is_percentage else 1)


def format_score_difference(score_difference: float, metric: Metric) -> str:
    """Format an already rounded `score_difference`, in percentage points if `metric` is a fraction."""
    return f"{100 * score_difference:.1f} points" if metric.is_percentage else f"{score_difference:,.10g}"


def format_difference_interval(interval: Interval, metric: Metric) -> str:
    low, high = (
        f"{100 * bound:.1f}" if metric.is_percentage else format_number(bound, 2)
        for bound in (interval.low, interval.high)
    )
    return f"{format_score_difference(interval.value, metric)} (95% interval {low} to {high})"


def get_percent_axis(metric: Metric, axis: Axes) -> Axes:
    """Return the value of `Chart.percent` for a chart that plots `metric` on `axis`."""
    return axis if metric.is_percentage else ""


def make_score_cell(interval: Interval | None, metric: Metric) -> Cell | None:
    if interval is None:
        return None
    return Cell(format_score(interval.value, metric), interval.value, format_score_interval(interval, metric))


def make_number_cell(value: float | None, unit: str = "") -> Cell | None:
    return None if value is None else Cell(format_number(value) + unit, value)


def make_speedup_cell(speedup: Interval | None) -> Cell | None:
    return Cell(f"{speedup.value:.2f}x", speedup.value, f"{speedup.low:.2f} to {speedup.high:.2f}") if speedup else None


def make_throughput_cell(timing: Timing, note: str = "") -> Cell:
    interval = timing.samples_per_s
    detail = f"±{format_number(100 * interval.half_width / interval.value, 2)}%"
    return Cell(format_number(interval.value), interval.value, f"{detail}, {note}" if note else detail)


def format_list(names: Iterable[str], max_items: int = MAX_LISTED_NAMES) -> str:
    """Join the unique `names` as `a, b and c`, or as `a, b and 3 more` if there are more than `max_items`."""
    items = list(dict.fromkeys(names))
    if len(items) > max_items:
        items[max_items - 1 :] = [f"{len(items) - max_items + 1:,} more"]
    *leading_items, last_item = items
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


def capitalize_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_dataset_label(info: DataInfo) -> str:
    """Return the dataset's label. File and directory names are quoted, so that `train` is not mistaken for a split."""
    if info.builtin:
        return info.name
    return f'the table "{info.name}"' if info.kind is DatasetType.TABLE else f'the dataset "{info.name}"'


def format_comparison_label(groups: list[TrialGroup]) -> str:
    """Return a label that identifies the test split of `groups` on a page with several test splits."""
    run_names = [group.run for group in groups if group.run]
    return (
        f"{format_dataset_label(groups[0].data)} ({format_list(run_names)})"
        if run_names
        else format_dataset_label(groups[0].data)
    )


def format_stats_label(stats: ModelStats, run_name: str) -> str:
    return format_model_label(stats.label, stats.arguments, run_name)


def format_score_label(info: DataInfo) -> str:
    return f"{'cross-validated' if info.folds else 'test'} {info.metric.label}"


def format_class_label(info: DataInfo, name: str) -> str:
    return name.replace("_", " ") if info.builtin else name


def format_mode_label(name: str) -> str:
    """Return the PyTorch names of the optimizations that the mode `name` enables."""
    mode = MODES[name]
    optimizations = {
        "AMP": mode.amp,
        "torch.compile": mode.compiler == "default",
        f"torch.compile ({mode.compiler})": mode.compiler_uses_cuda_graphs,
        "CUDA graph": mode.graph,
        "Winograd convolution": mode.winograd,
    }
    return " + ".join(label for label, is_enabled in optimizations.items() if is_enabled) or FP32.name
