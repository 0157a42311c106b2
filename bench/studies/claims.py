"""Compare the expected score of each registry model with its measured score."""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING, NamedTuple

from bench.analysis import stats
from bench.analysis.scores import TrialGroup
from bench.config.specs import ModelInstanceSpec, ModelSpec
from bench.errors import DataUnavailableError
from bench.reporting.formatting import format_score, format_score_interval
from bench.reporting.scores import format_expected_range
from bench.storage.figures import Cell, Chart, Row, Table
from bench.storage.records import Perturbation, ScoreDetails
from bench.studies.mlp_vs_cnn import format_retained_accuracy
from bench.studies.study import Findings, Study, StudyResults, format_claim_verdict
from bench.tasks import RMSE

if TYPE_CHECKING:
    from bench.studies.study import StudyBuilder

HOUSE_PRICES_DATASET = "house-prices"
COMPARED_RECIPES = ("plain", "tuned")
EXPECTED_MLP_PARAM_COUNT = 3_722_852


class ExpectedScore(NamedTuple):
    dataset: str
    model: str
    text: str
    low: float
    high: float


def _list_expected_scores() -> list[ExpectedScore]:
    return [
        _get_registry_expected_score("cifar100", "mlp"),
        _get_registry_expected_score("cifar100", "cnn"),
        ExpectedScore("fashion-mnist", "linear", "about 85%", 0.84, 0.86),
        ExpectedScore("fashion-mnist", "mlp-256", "88-90%", 0.88, 0.90),
        ExpectedScore(HOUSE_PRICES_DATASET, "linear", "log-RMSE 0.170", 0.16, 0.18),
    ]


def _get_registry_expected_score(dataset: str, model: str) -> ExpectedScore:
    from bench.registry.lookup import get_model_registry

    low, high = get_model_registry()[model].bands[dataset]
    return ExpectedScore(dataset, model, format_expected_range((low, high)), low, high)


def add_claims_trials(builder: StudyBuilder) -> None:
    # The reference MLP on CIFAR-100, whose parameter count is computed without loading the dataset.
    reference = ModelInstanceSpec(ModelSpec("mlp", "mlp"), (3, 32, 32), 100)
    builder.plan_builder.add_model_instance(reference)
    for dataset in ("cifar100", "fashion-mnist"):
        try:
            data = builder.add_dataset(dataset=dataset)
        except DataUnavailableError as error:
            builder.progress.log(str(error))
            continue
        for model in [expected.model for expected in _list_expected_scores() if expected.dataset == dataset]:
            for recipe in COMPARED_RECIPES:
                builder.add_trial(model, f"{dataset} {recipe}", data, recipe=recipe)
    _add_house_prices_trials(builder)


def _add_house_prices_trials(builder: StudyBuilder) -> None:
    data_directory = builder.options.resolved_data_dir
    if not (data_directory and (file := data_directory / HOUSE_PRICES_DATASET / "train.csv").is_file()):
        return
    dataset_options = {"dataset": str(file), "target": "SalePrice", "folds": 5}
    textbook_recipe = {
        "lr": 5.0,
        "batch_size": 64,
        "epochs": builder.options.epochs or 100,
        "inputs": "unit",
        "keep": "last",
    }
    builder.add_trial(
        "linear",
        f"{HOUSE_PRICES_DATASET} plain",
        builder.add_dataset(HOUSE_PRICES_DATASET, **dataset_options),
        recipe="plain",
        **textbook_recipe,
    )
    builder.add_trial(
        "linear",
        f"{HOUSE_PRICES_DATASET} tuned",
        builder.add_dataset(f"{HOUSE_PRICES_DATASET}-log", **dataset_options, log_target=True),
    )


def _compute_comparable_score(group: TrialGroup) -> stats.Interval:
    if group.metric != RMSE:
        return group.score
    fold_scores = [_compute_clamped_log_rmse(record.test) for record in group.trials]
    return stats.make_symmetric_interval(statistics.fmean(fold_scores), stats.compute_margin_of_error(fold_scores))


def _compute_clamped_log_rmse(test_details: ScoreDetails) -> float:
    """Return the RMSE of log prices, with predictions clamped to at least 1 as in Dive into Deep Learning."""
    pairs = zip(test_details.true or [], test_details.predicted or [], strict=True)
    return math.sqrt(statistics.fmean(math.log(max(predicted, 1) / true) ** 2 for true, predicted in pairs))


def _compare_with_expected_score(expected: ExpectedScore, score: stats.Interval, sign: int) -> str:
    if expected.low <= score.value <= expected.high:
        return "reached"
    if score.low <= expected.high and score.high >= expected.low:
        return "within noise"
    return "exceeded" if sign * (score.value - expected.low) > 0 else "missed"


def analyze_expected_scores(study_results: StudyResults) -> Findings:
    chart = Chart("Test accuracy and the expected range", "dots", "accuracy", percent="x")
    verdicts: dict[str, list[str]] = {recipe: [] for recipe in COMPARED_RECIPES}
    rows: list[Row] = []
    expected_scores = _list_expected_scores()
    for expected in expected_scores:
        label = f"{expected.model} on {expected.dataset}"
        row: Row = {"Model and data": label, "Expected": expected.text}
        for recipe in COMPARED_RECIPES:
            group = study_results.find_group(expected.model, f"{expected.dataset} {recipe}")
            column = f"{recipe.capitalize()} recipe"
            if not (group and group.trials):
                row[column] = str(group.status) if group else "not measured: no data"
                continue
            score = _compute_comparable_score(group)
            verdicts[recipe].append(_compare_with_expected_score(expected, score, group.sign))
            detail = f"{format_score_interval(score, group.metric)}: {verdicts[recipe][-1]}"
            row[column] = Cell(format_score(score.value, group.metric), score.value, detail)
            if group.metric.is_percentage:
                chart.add_point(f"{recipe} recipe", score, label, expected_range=(expected.low, expected.high))
        rows.append(row)
    sentences = [
        _format_claims_conclusion(verdicts, len(expected_scores)),
        _format_param_count_finding(study_results),
        *_format_robustness_findings(study_results),
    ]
    return Findings(sentences, [chart], [Table.from_rows("", rows)])


def _format_param_count_finding(study_results: StudyResults) -> str:
    param_count = next(
        model_stats.params for model_stats in study_results.results.sizes.values() if model_stats.model == "mlp"
    )
    return (
        f"The reference MLP should have {EXPECTED_MLP_PARAM_COUNT:,} parameters on CIFAR-100, and has "
        f"{param_count or 0:,}."
    )


def _format_claims_conclusion(verdicts: dict[str, list[str]], expected_count: int) -> str:
    reached_counts = {
        recipe: sum(value in ("reached", "exceeded") for value in values) for recipe, values in verdicts.items()
    }
    measured_count = len(verdicts["tuned"])
    outcome = (
        format_claim_verdict(reached_counts["plain"] == expected_count, "missed" in verdicts["plain"])
        if measured_count
        else "was not tested"
    )
    conclusion = (
        f"The claim {outcome}. Of {measured_count} expected scores, the plain recipes reach {reached_counts['plain']}, "
        f"and the tuned ones {reached_counts['tuned']}."
    )
    return (
        f"{conclusion} {expected_count - measured_count} more were not measured."
        if measured_count < expected_count
        else conclusion
    )


def _format_robustness_findings(study_results: StudyResults) -> list[str]:
    mlp, cnn = (study_results.find_group(model, "cifar100 plain") for model in ("mlp", "cnn"))
    if not (mlp and cnn and mlp.trials and cnn.trials):
        return []
    perturbations = (Perturbation.TRANSLATE_4, Perturbation.HFLIP, Perturbation.ROTATE_90)
    return [format_retained_accuracy(cnn, mlp, perturbation) for perturbation in perturbations]


CLAIMS_STUDY = Study(
    "claims",
    "Do the models reach their expected scores?",
    claim="A plain training script is enough to reach the score that each model is known for.",
    setup="Five pairs of a model and a dataset are each trained with a plain recipe and with the tuned one.",
    source="the recipes for Fashion-MNIST and House Prices are from Dive into Deep Learning (Zhang et al.)",
    notes=(
        "On CIFAR-100 the plain recipe is Adam with no augmentation. 'About 85%' is read as 84-86%, and 0.170 as "
        "0.16-0.18. House Prices is read from house-prices/train.csv in the data directory, and cross-validated over "
        "5 folds.",
    ),
    add_trials=add_claims_trials,
    analyze=analyze_expected_scores,
)
