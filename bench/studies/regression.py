"""Studies on synthetic regressions: polynomial degree and weight decay."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial, chebyshev

from bench.analysis import stats
from bench.analysis.scores import TrialGroup, is_significantly_better
from bench.reporting.formatting import format_number, make_number_cell
from bench.reporting.scores import describe_paired_comparison
from bench.storage.figures import Chart, Row, Table
from bench.studies.study import (
    Findings,
    MissingResultError,
    Study,
    StudyResults,
    format_claim_verdict,
    format_textbook_citation,
    get_group_label,
)

if TYPE_CHECKING:
    from bench.storage.data_info import DataInfo
    from bench.studies.study import StudyBuilder


SGD_OVERRIDES = {"recipe": "plain", "optimizer": "sgd", "keep": "last"}
_MAX_CURVE_POINTS = 50

CUBIC = Polynomial([5, 1.2, -3.4, 5.6])
NOISE_STD = 0.1
DEGREES = {"degree 0": 0, "degree 1": 1, "degree 3": 3, "degree 19": 19}
_POLYNOMIAL_SPLIT_SIZES = {"train": 100, "val": 100, "test": 300}
_TRAIN_SLICE = slice(_POLYNOMIAL_SPLIT_SIZES["train"])
_TEST_SLICE = slice(-_POLYNOMIAL_SPLIT_SIZES["test"], None)
_DISTANCE_CAPTION = (
    "Distances are from the true cubic, on test rows. A high degree can have a small median, because it deviates "
    "only where training rows are sparse."
)
_POLYNOMIAL_RECIPE = SGD_OVERRIDES | {"lr": 0.01, "batch_size": 10, "init": "normal"}

WEIGHT_DECAY_VALUES = (0.0, 3.0)
_WEIGHT_DECAY_SPLIT_SIZES = {"train": 20, "val": 100, "test": 100}
_WEIGHT_DECAY_RECIPE = SGD_OVERRIDES | {"lr": 0.003, "batch_size": 5, "init": "unit-normal"}


def add_synthetic_dataset(
    builder: StudyBuilder, name: str, inputs: np.ndarray, targets: np.ndarray, split_sizes: dict[str, int]
) -> DataInfo:
    """Add a regression dataset to the plan. `split_sizes` maps each split to its row count, in row order."""
    from bench.studies.study import create_vector_dataset

    splits = [split for split, count in split_sizes.items() for _ in range(count)]
    return builder.plan_builder.add_dataset(create_vector_dataset(name, inputs, targets, splits))


def make_loss_chart(groups: list[TrialGroup]) -> Chart:
    chart = Chart("Loss while training", "lines", "epoch", "loss", log="y")
    chart.caption = "The loss is half the mean squared error."
    for group in groups:
        label = get_group_label(group)
        curve = group.trials[0].curve
        for epoch, point in list(enumerate(curve, 1))[:: len(curve) // _MAX_CURVE_POINTS + 1]:
            chart.add_point(f"{label}, validation", epoch, point.val_loss, label)
            chart.add_point(f"{label}, training", epoch, point.train_loss, label)
    return chart


class PolynomialFit(NamedTuple):
    """Predictions of a trained polynomial on the test rows, sorted by ascending `x`."""

    x: np.ndarray
    y: np.ndarray
    train_error: float

    @property
    def distances(self) -> np.ndarray:
        return abs(self.y - CUBIC(self.x))


def _generate_cubic_samples() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.RandomState(0)
    x = rng.normal(size=sum(_POLYNOMIAL_SPLIT_SIZES.values()))
    return x, CUBIC(x) + rng.normal(0, NOISE_STD, len(x))


def _compute_orthogonal_features(x: np.ndarray, degree: int) -> np.ndarray:
    """Return polynomial features of `x` up to `degree` that are orthogonal on the training rows.

    On raw powers of `x`, SGD diverges or stops far from the optimum.
    """
    basis = chebyshev.chebvander(x / abs(x[_TRAIN_SLICE]).max(), degree)
    _, r_factor = np.linalg.qr(basis[_TRAIN_SLICE])
    return np.linalg.solve(r_factor.T, basis.T).T * _POLYNOMIAL_SPLIT_SIZES["train"] ** 0.5


def add_polynomial_trials(builder: StudyBuilder) -> None:
    x, y = _generate_cubic_samples()
    for label, degree in DEGREES.items():
        builder.add_trial(
            "linear",
            label,
            add_synthetic_dataset(builder, label, _compute_orthogonal_features(x, degree), y, _POLYNOMIAL_SPLIT_SIZES),
            **_POLYNOMIAL_RECIPE,
        )


def _get_polynomial_fit(group: TrialGroup) -> PolynomialFit:
    """Return the fit of the first seed. Records store no inputs, so test rows are matched by target value."""
    x, y = (values[_TEST_SLICE] for values in _generate_cubic_samples())
    test_details = group.trials[0].test
    if test_details.samples != len(x):
        raise MissingResultError(f"{group.label} was evaluated on {test_details.samples} test rows, expected {len(x)}")
    differences = np.subtract.outer(np.array(test_details.true), y)
    row_indices = np.abs(differences).argmin(1)
    order = x[row_indices].argsort()
    return PolynomialFit(x[row_indices][order], np.array(test_details.predicted)[order], group.trials[0].train_score)


def _make_polynomial_charts(fits: dict[str, PolynomialFit]) -> list[Chart]:
    x, y = (values[_TRAIN_SLICE] for values in _generate_cubic_samples())
    margin = 0.15 * np.ptp(y)
    fit_chart = Chart("The fitted polynomials", "lines", "x", "y", scattered=["training rows"])
    fit_chart.y_limits = (float(y.min() - margin), float(y.max() + margin))
    error_chart = Chart(
        "Each fit minus the true cubic", "lines", "x", "error", y_limits=(-5 * NOISE_STD, 5 * NOISE_STD)
    )
    error_chart.caption = f"The noise has a standard deviation of {NOISE_STD}."
    for label in list(DEGREES)[1:]:
        for x_value, y_value in zip(fits[label].x.tolist(), fits[label].y.tolist(), strict=True):
            fit_chart.add_point(label, x_value, y_value)
            if DEGREES[label] >= CUBIC.degree():
                error_chart.add_point(label, x_value, y_value - float(CUBIC(x_value)))
    for x_value, y_value in zip(x.tolist(), y.tolist(), strict=True):
        fit_chart.add_point("training rows", x_value, y_value)
    return [fit_chart, error_chart]


def analyze_polynomial(study_results: StudyResults) -> Findings:
    fits = {label: _get_polynomial_fit(study_results("linear", label)) for label in DEGREES}
    linear_fit, cubic_fit, high_degree_fit = (fits[f"degree {degree}"] for degree in (1, 3, 19))
    # Use a sign test, because the few rows at the ends of the range would dominate a mean.
    signs = np.sign(high_degree_fit.distances - cubic_fit.distances)
    is_further = signs.sum() > 0 and stats.compute_sign_flip_p_value(signs) < 0.05
    underfits = linear_fit.train_error > 10 * NOISE_STD
    fits_well = cubic_fit.train_error < 1.5 * NOISE_STD
    is_supported = underfits and fits_well and high_degree_fit.train_error < cubic_fit.train_error and is_further
    conclusion = (
        f"The claim {format_claim_verdict(is_supported, not is_supported)}. "
        f"Training RMSE is {format_number(linear_fit.train_error)} at degree 1, "
        f"{format_number(cubic_fit.train_error, 2)} at 3 and {format_number(high_degree_fit.train_error, 2)} at 19. "
        f"Degree 19 is further from the true cubic than degree 3 on {(signs > 0).mean():.0%} of the test rows."
    )
    rows: list[Row] = [
        {
            "Polynomial": label,
            "Training RMSE": make_number_cell(fit.train_error),
            "Median distance": make_number_cell(float(np.median(fit.distances))),
            "90th percentile": make_number_cell(float(np.percentile(fit.distances, 90))),
        }
        for label, fit in fits.items()
    ]
    return Findings(
        [conclusion], _make_polynomial_charts(fits), [Table.from_rows("Error by degree", rows, _DISTANCE_CAPTION)]
    )


POLYNOMIAL_STUDY = Study(
    "polynomial",
    "When does a model underfit or overfit?",
    claim="On a cubic, degree 1 underfits, degree 3 fits, and degree 19 overfits.",
    setup="Polynomials are fitted to 100 noisy samples of a cubic, and compared with it on 300 new ones.",
    source=format_textbook_citation("Model Selection, Underfitting, and Overfitting"),
    notes=(
        "y = 5 + 1.2x - 3.4x² + 5.6x³, with x standard normal and noise with a standard deviation of 0.1. "
        "SGD with a learning rate of 0.01 and batches of 10, on orthogonal polynomials; "
        "the final weights are evaluated.",
        "A fit underfits if its training RMSE is ten times the noise. It overfits if it is closer than degree 3 to "
        "the training rows, and further from the cubic on most test rows, by a sign test. The test RMSE of degree 19 "
        "is not used, because it is dominated by a few rows at the ends of the range.",
    ),
    add_trials=add_polynomial_trials,
    analyze=analyze_polynomial,
    epochs=400,
)


def add_weight_decay_trials(builder: StudyBuilder) -> None:
    rng = np.random.RandomState(0)
    inputs = rng.normal(size=(sum(_WEIGHT_DECAY_SPLIT_SIZES.values()), 200))
    targets = 0.05 + 0.01 * inputs.sum(1) + rng.normal(0, 0.01, len(inputs))
    data = add_synthetic_dataset(builder, "200 inputs", inputs, targets, _WEIGHT_DECAY_SPLIT_SIZES)
    for decay in WEIGHT_DECAY_VALUES:
        builder.add_trial("linear", f"decay {decay:g}", data, weight_decay=decay, **_WEIGHT_DECAY_RECIPE)


def analyze_weight_decay(study_results: StudyResults) -> Findings:
    unregularized, regularized = (study_results("linear", f"decay {decay:g}") for decay in WEIGHT_DECAY_VALUES)
    unregularized_norm, regularized_norm = (
        float(np.mean(group.compute_seed_means(lambda record: record.weight_norm)))
        for group in (unregularized, regularized)
    )
    norm_chart = Chart("Norm of the weights", "bars", "L2 norm")
    for group, norm in ((unregularized, unregularized_norm), (regularized, regularized_norm)):
        norm_chart.add_point(get_group_label(group), norm, get_group_label(group), text=format_number(norm))
    outcome = format_claim_verdict(
        is_significantly_better(regularized, unregularized) and regularized_norm < unregularized_norm,
        is_significantly_better(unregularized, regularized) or regularized_norm >= unregularized_norm,
    )
    conclusion = (
        f"The claim {outcome}. Weight decay takes the test RMSE from {format_number(unregularized.score.value)} to "
        f"{format_number(regularized.score.value)}, "
        f"and the weights' norm from {format_number(unregularized_norm)} to {format_number(regularized_norm)}."
    )
    return Findings(
        [conclusion, describe_paired_comparison(unregularized, regularized)],
        [make_loss_chart([unregularized, regularized]), norm_chart],
    )


WEIGHT_DECAY_STUDY = Study(
    "weight-decay",
    "Does weight decay reduce overfitting?",
    claim="Weight decay lowers both the test error and the norm of the weights.",
    setup="A linear regression with 200 inputs is trained on only 20 generated samples, with weight decay 0 and 3.",
    source=format_textbook_citation("Weight Decay"),
    notes=(
        "y = 0.05 + 0.01 times the sum of 200 standard normal inputs, plus noise with a standard deviation of 0.01.",
        "SGD with a learning rate of 0.003 and batches of 5, from weights drawn from N(0, 1). "
        "The bias does not decay, and the final weights are evaluated.",
    ),
    add_trials=add_weight_decay_trials,
    analyze=analyze_weight_decay,
    epochs=100,
)
