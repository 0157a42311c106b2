"""Tasks (losses and output decoding) and their metrics.

`--help` and the report import this module, so torch and numpy are imported only inside the functions that use them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


_MIN_PROBABILITY = 1e-15  # Log-loss clips probabilities to this minimum, so that it is finite.

# (column name, values) pairs. This is a list, not a dict, because a class name may equal another column name.
type PredictionColumns = list[tuple[str, np.ndarray]]

_CALIBRATION_BIN_COUNT = 10


@dataclass(frozen=True)
class Metric:
    """A metric whose score is the mean of per-sample values, or the square root of that mean.

    For a metric that is not a simple mean, the per-sample value is the score plus the sample's influence function.
    Confidence intervals and paired differences can therefore be computed in the same way for every metric.
    """

    name: str  # The identifier in stored results.
    label: str  # The display name.
    # The function that computes the per-sample values from outputs and targets.
    per_sample: Callable[[np.ndarray, np.ndarray], np.ndarray] = field(compare=False)
    higher_is_better: bool = False  # The best score is 1 if true, and 0 otherwise.
    is_percentage: bool = False  # The score is displayed as a percentage.
    is_root: bool = False  # The score is the square root of the mean of the per-sample values.
    min_value: float = 0.0
    needs_distinct_targets: bool = False  # The metric is undefined if all samples have the same target.
    uses_probabilities: bool = False  # Probability calibration affects the score.

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes a better score larger."""
        return 1 if self.higher_is_better else -1

    @property
    def max_value(self) -> float:
        return 1.0 if self.higher_is_better else math.inf

    def compute_score(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        """Return the score of `outputs` against `targets`, or NaN if any output is not finite."""
        if not (abs(outputs) < math.inf).all():
            return math.nan
        return self.aggregate_values(self.per_sample(outputs, targets))

    def aggregate_values(self, values: np.ndarray) -> float:
        """Return the score for the per-sample `values`."""
        mean = float(values.mean())
        return mean**0.5 if self.is_root else min(max(mean, self.min_value), self.max_value)

    def to_log_scale(self) -> Metric:
        """Return this metric renamed for a log-transformed target."""
        return replace(self, name=f"log_{self.name}", label=f"log-{self.label}")

    def select_positive_class(self, label: int, name: str) -> Metric:
        """Return this metric for binary classification with `label` as the positive class.

        Only average precision depends on which class is positive.
        """
        if self != AVERAGE_PRECISION:
            return self
        per_sample = partial(_compute_one_vs_rest, _compute_average_precision, positive_label=label)
        return replace(self, label=f"{self.label} for {name}", per_sample=per_sample)


def softmax(logits: np.ndarray) -> np.ndarray:
    import numpy as np

    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def _compute_correct_mask(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return (logits.argmax(1) == labels).astype(float)


def find_calibration_bins(confidence: np.ndarray | float) -> np.ndarray:
    """Return the index of the equal-width bin that contains each `confidence`, which is a probability."""
    import numpy as np

    return np.minimum(confidence * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)


def _compute_balanced_accuracy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    import numpy as np

    correct = _compute_correct_mask(logits, labels)
    _, class_indices, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(class_indices, correct) / class_counts
    weights = len(labels) / (len(class_counts) * class_counts)
    return recalls.mean() + weights[class_indices] * (correct - recalls[class_indices])


def _compute_log_loss(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    import numpy as np

    true_class_probabilities = softmax(logits.astype(float))[np.arange(len(labels)), labels]
    return -np.log(true_class_probabilities.clip(min=_MIN_PROBABILITY))


def _compute_one_vs_rest(
    binary_metric: Callable[[np.ndarray, np.ndarray], np.ndarray],
    logits: np.ndarray,
    labels: np.ndarray,
    positive_label: int | None = None,
) -> np.ndarray:
    """Return the one-vs-rest per-sample values, averaged over the classes in `labels` or for `positive_label` only."""
    import numpy as np

    probabilities = softmax(logits.astype(float))
    classes = np.unique(labels) if positive_label is None else [positive_label]
    total = np.zeros(len(labels))
    for label in classes:
        _, rank = np.unique(probabilities[:, label], return_inverse=True)
        is_positive = labels == label
        positives, negatives = np.bincount(rank, is_positive), np.bincount(rank, ~is_positive)
        total += binary_metric(positives, negatives)[is_positive.astype(int), rank]
    return total / len(classes)


def _compute_roc_auc(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Return the per-sample ROC AUC values of a negative and a positive sample at each rank (DeLong et al., 1988).

    `positives` and `negatives` are the sample counts at each rank.
    """
    import numpy as np

    prevalence = positives.sum() / (positives + negatives).sum()
    negatives_below = (negatives.cumsum() - negatives / 2) / negatives.sum()
    positives_above = 1 - (positives.cumsum() - positives / 2) / positives.sum()
    area = negatives_below @ positives / positives.sum()
    return area + np.stack([(positives_above - area) / (1 - prevalence), (negatives_below - area) / prevalence])


def _compute_average_precision(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Return the per-sample average precision values, in the same layout as `_compute_roc_auc`.

    A sample affects the precision at its own rank and at all lower ranks.
    """
    import numpy as np

    predicted_positives = (positives + negatives)[::-1].cumsum()[::-1]
    precision = positives[::-1].cumsum()[::-1] / predicted_positives
    average = precision @ positives / positives.sum()
    negative_influence = -(positives * precision / predicted_positives).cumsum()
    positive_influence = precision - average + (positives / predicted_positives).cumsum() + negative_influence
    return average + np.stack([negative_influence, positive_influence]) * predicted_positives[0] / positives.sum()


def _compute_squared_error(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return (outputs[:, 0] - targets) ** 2


def _compute_absolute_error(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return abs(outputs[:, 0] - targets)


def _compute_r2(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    errors = _compute_squared_error(outputs, targets)
    deviations = (targets - targets.mean()) ** 2
    unexplained = errors.mean() / deviations.mean()
    return 1 - unexplained - (errors - unexplained * deviations) / deviations.mean()


_ranking_metric = partial(Metric, higher_is_better=True, needs_distinct_targets=True, uses_probabilities=True)

ACCURACY = Metric("accuracy", "accuracy", _compute_correct_mask, higher_is_better=True, is_percentage=True)
BALANCED_ACCURACY = replace(
    ACCURACY, name="balanced_accuracy", label="balanced accuracy", per_sample=_compute_balanced_accuracy
)
ROC_AUC = _ranking_metric("roc_auc", "ROC AUC", partial(_compute_one_vs_rest, _compute_roc_auc))
AVERAGE_PRECISION = _ranking_metric(
    "average_precision", "average precision", partial(_compute_one_vs_rest, _compute_average_precision)
)
LOG_LOSS = Metric("log_loss", "log-loss", _compute_log_loss, uses_probabilities=True)
RMSE = Metric("rmse", "RMSE", _compute_squared_error, is_root=True)
MAE = Metric("mae", "MAE", _compute_absolute_error)
R2 = Metric("r2", "R²", _compute_r2, higher_is_better=True, min_value=-math.inf, needs_distinct_targets=True)

CLASSIFICATION_METRICS = (ACCURACY, BALANCED_ACCURACY, ROC_AUC, AVERAGE_PRECISION, LOG_LOSS)
REGRESSION_METRICS = (RMSE, MAE, R2)
METRICS = {metric.name: metric for metric in (*CLASSIFICATION_METRICS, *REGRESSION_METRICS)}


def normalize_metric_name(text: str) -> str:
    """Convert a spelling such as `ROC-AUC`, `log loss` or `R²` to the stored metric name."""
    name = text.lower().replace("-", "_").replace(" ", "_").replace("²", "2")
    return {"auc": ROC_AUC.name, "logloss": LOG_LOSS.name}.get(name, name)


@dataclass(frozen=True)
class Task(ABC):
    name: str
    has_classes: bool  # Targets are class indices, and the model has one output per class.
    metrics: ClassVar[tuple[Metric, ...]]  # The first metric is the default.

    def get_metric(self, name: str | None, log_target: bool) -> Metric:
        metric = METRICS[name] if name else self.metrics[0]
        return metric.to_log_scale() if log_target else metric

    @abstractmethod
    def compute_dummy_outputs(self, targets: np.ndarray, num_outputs: int, metric: Metric) -> np.ndarray:
        """Return the constant output row with the best `metric` on `targets`, for the dummy baseline."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor: ...

    @abstractmethod
    def generate_random_targets(self, sample_count: int, num_outputs: int) -> Tensor:
        """Return `sample_count` random targets, for timing a step without a dataset."""

    @abstractmethod
    def predict_targets(self, outputs: np.ndarray) -> np.ndarray:
        """Return the predicted target for each row of `outputs`."""

    @abstractmethod
    def decode_outputs(
        self, outputs: Sequence[np.ndarray], target: str | None, classes: Sequence[object], log_target: bool
    ) -> PredictionColumns:
        """Return the columns that `predict` writes. `outputs` has one array for the model of each fold."""


class Classification(Task):
    metrics = CLASSIFICATION_METRICS

    def compute_dummy_outputs(self, targets: np.ndarray, num_outputs: int, metric: Metric) -> np.ndarray:
        import numpy as np

        return np.log(np.bincount(targets, minlength=num_outputs).clip(min=1e-9))

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        from torch.nn import functional

        return functional.cross_entropy(outputs.float(), targets, label_smoothing=label_smoothing)

    def generate_random_targets(self, sample_count: int, num_outputs: int) -> Tensor:
        import torch

        return torch.randint(num_outputs, (sample_count,))

    def predict_targets(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)

    def decode_outputs(
        self, outputs: Sequence[np.ndarray], target: str | None, classes: Sequence[object], log_target: bool
    ) -> PredictionColumns:
        import numpy as np

        probabilities = np.mean([softmax(logits) for logits in outputs], 0)
        labels = np.array(classes, object if isinstance(classes[0], str) else None)[self.predict_targets(probabilities)]
        name = target or "label"
        by_class = zip(map(str, classes), probabilities.T, strict=True)
        return [(name, labels), (f"{name}_probability", probabilities.max(1)), *by_class]


class Regression(Task):
    metrics = REGRESSION_METRICS

    def compute_dummy_outputs(self, targets: np.ndarray, num_outputs: int, metric: Metric) -> np.ndarray:
        import numpy as np

        return np.array([np.median(targets) if metric.per_sample is MAE.per_sample else targets.mean()])

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        from torch.nn import functional

        return functional.mse_loss(outputs.float().squeeze(1), targets) / 2

    def generate_random_targets(self, sample_count: int, num_outputs: int) -> Tensor:
        import torch

        return torch.randn(sample_count)

    def predict_targets(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0]

    def decode_outputs(
        self, outputs: Sequence[np.ndarray], target: str | None, classes: Sequence[object], log_target: bool
    ) -> PredictionColumns:
        import numpy as np

        values = self.predict_targets(np.mean(outputs, 0))
        return [(target or "prediction", np.exp(values) if log_target else values)]


class UnlabeledTask(Regression):
    """The task for timing a step without a dataset, where the outputs may have any shape."""

    def compute_loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        return outputs.float().square().mean()


CLASSIFICATION = Classification("classification", has_classes=True)
REGRESSION = Regression("regression", has_classes=False)
TASKS = {task.name: task for task in (CLASSIFICATION, REGRESSION)}
UNLABELED = UnlabeledTask("unlabelled", has_classes=False)
STORED_TASKS = TASKS | {UNLABELED.name: UNLABELED}
