"""Evaluating a trained model: temperature scaling, test metrics, robustness and layer statistics."""

import base64
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.config.modes import FP32
from bench.config.specs import ModelInstanceSpec, get_model_input_shape
from bench.data.dataset import Dataset
from bench.device import preserve_torch_settings
from bench.modeling.building import list_weight_layers
from bench.modeling.state import seed_everything
from bench.registry.lookup import load_model_entry
from bench.storage.records import (
    LayerSignal,
    Perturbation,
    Score,
    ScoreDetails,
    TrialLog,
    TrialRecord,
    TrialResult,
    ValidatedTrial,
)
from bench.storage.run_directory import get_checkpoint_path, get_predictions_path, write_arrays
from bench.storage.status import Outcome, Status
from bench.tasks import ACCURACY, BALANCED_ACCURACY, Metric, Task, find_calibration_bins, softmax
from bench.training.estimator import TrialRequest, TrialSamples
from bench.training.predictor import Predictor
from bench.workers.model_worker import convert_to_worker_error
from bench.workers.worker import ProgressCallback

_MAX_TEMPERATURE = 50  # The fitted temperature is in [1 / _MAX_TEMPERATURE, _MAX_TEMPERATURE].
_BISECTION_STEPS = 16
_MAX_CALIBRATION_LOGITS = 10**7  # Maximum number of logit values used to fit the temperature.

_MAX_TRAIN_SCORE_SAMPLES = 4000
_MAX_CONFUSION_PAIRS = 10
_MAX_SCATTER_POINTS = 300

MAX_ROBUSTNESS_SAMPLES = 1000


def calibrate_trial(
    log: TrialLog, samples: TrialSamples, val_outputs: np.ndarray, best_epoch: int | None = None
) -> ValidatedTrial:
    """Return `log` with the temperature and the validation results of the raw `val_outputs` of `best_epoch`.

    The caller sets `train_seconds`, which includes the time of this call.
    """
    task = samples.info.task
    val_indices = samples.split.val
    logits = torch.from_numpy(val_outputs)
    targets = samples.get_loss_targets(val_indices)
    temperature = None
    if task.has_classes:
        max_samples = _MAX_CALIBRATION_LOGITS // logits.shape[1]
        temperature = fit_temperature(logits[:max_samples], targets[:max_samples])
    divisor = temperature or 1.0
    if best_epoch and not samples.info.metric.uses_probabilities:
        val_score = log.curve[best_epoch - 1].val_score
    else:
        val_score = samples.compute_score(samples.encoding.unscale_outputs(val_outputs / divisor), val_indices)
    return ValidatedTrial(
        **vars(log),
        train_seconds=0.0,
        val_score=val_score,
        val_loss=task.compute_loss(logits / divisor, targets).item(),
        best_epoch=best_epoch,
        temperature=temperature,
    )


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature that minimizes the cross-entropy of `logits` against `labels`."""
    sample_count, num_classes = logits.shape
    # Smooth the labels as in Platt scaling, so that a small, perfectly classified split does not cause overconfidence.
    label_smoothing = 1 / (sample_count + 2)
    targets = functional.one_hot(labels, num_classes) * (1 - label_smoothing) + label_smoothing / num_classes
    low, high = -math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE)
    # The loss is convex in the inverse temperature, so its derivative changes sign once.
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_overconfident = (((logits / math.exp(middle)).softmax(1) - targets) * logits).sum() > 0
        low, high = (middle, high) if is_overconfident else (low, middle)
    return math.exp((low + high) / 2)


def evaluate_test_split(
    request: TrialRequest, record: ValidatedTrial, samples: TrialSamples, predict_fn: Callable[[np.ndarray], np.ndarray]
) -> TrialRecord:
    """Return `record` with its test and training scores, and write the test predictions to the run directory."""
    test_indices = samples.split.test
    train_indices = _select_train_subset(samples)
    outputs = predict_fn(test_indices)
    test_score = samples.compute_score(outputs, test_indices)
    train_score = samples.compute_score(predict_fn(train_indices), train_indices)
    if not math.isfinite(test_score + train_score):
        scores_text = f"test score {test_score:g}, training score {train_score:g}"
        status = Status(Outcome.DIVERGED, f"the outputs of the best checkpoint are not finite ({scores_text})")
        return record.to_failure(status)

    task = samples.info.task
    targets = samples.targets[test_indices]
    predicted = task.predict_targets(outputs)
    write_arrays(
        get_predictions_path(request.run_directory, request.trial.name),
        row=test_indices,
        target=targets,
        predicted=predicted,
    )

    metric = samples.info.metric
    scores = _compute_test_scores(samples, outputs)
    primary_score = scores.pop(metric.name)
    dummy_outputs = task.compute_dummy_outputs(samples.targets[samples.split.seen], samples.info.outputs, metric)
    dummy_scores = _compute_test_scores(samples, np.broadcast_to(dummy_outputs, outputs.shape))
    details = ScoreDetails(
        len(test_indices), primary_score.group_means, len(train_indices), others=scores, dummy_scores=dummy_scores
    )
    if task.has_classes:
        details = _add_classification_details(details, outputs, predicted, targets)
    else:  # The rows are sorted by hash, so a prefix is a random sample.
        details = replace(
            details,
            true=_round_to_significant_digits(targets[:_MAX_SCATTER_POINTS]),
            predicted=_round_to_significant_digits(predicted[:_MAX_SCATTER_POINTS]),
        )
    return TrialResult(**vars(record), test_score=test_score, train_score=train_score, test=details)


def _select_train_subset(samples: TrialSamples) -> np.ndarray:
    """Return a subset of the training indices with at least two distinct targets, as some metrics require."""
    train_indices = samples.split.train
    subset = train_indices[:_MAX_TRAIN_SCORE_SAMPLES]
    train_targets = samples.targets[train_indices]
    differs_from_first = train_targets != train_targets[0]
    return (
        subset if differs_from_first[: len(subset)].any() else np.append(subset, train_indices[differs_from_first][:1])
    )


def _compute_test_scores(samples: TrialSamples, outputs: np.ndarray) -> dict[str, Score]:
    """Return the test score of `outputs` for each reported metric."""
    info = samples.info
    metrics = [info.metric]
    if info.task.has_classes:
        metrics += [ACCURACY, BALANCED_ACCURACY] if info.imbalanced else [ACCURACY]
    return {metric.name: _compute_test_score(metric, samples, outputs) for metric in dict.fromkeys(metrics)}


def _compute_test_score(metric: Metric, samples: TrialSamples, outputs: np.ndarray) -> Score:
    values = metric.per_sample(outputs, samples.targets[samples.split.test])
    group_sums = np.bincount(samples.test_groups, values)
    group_sizes = np.bincount(samples.test_groups)
    group_means = group_sums / group_sizes
    if not samples.info.split.is_random and len(group_sizes) > 1:
        # Use jackknife pseudo-values, which are the group means weighted for unequal group sizes.
        leave_one_out_means = (group_sums.sum() - group_sums) / (group_sizes.sum() - group_sizes)
        group_means = len(group_sizes) * values.mean() - (len(group_sizes) - 1) * leave_one_out_means
    return Score(metric.aggregate_values(values), _round_to_significant_digits(group_means))


def _add_classification_details(
    details: ScoreDetails, logits: np.ndarray, predicted: np.ndarray, labels: np.ndarray
) -> ScoreDetails:
    num_classes = logits.shape[1]
    correct_mask = predicted == labels
    return replace(
        details,
        hits=base64.b64encode(np.packbits(correct_mask).tobytes()).decode(),
        top5=_compute_top5_accuracy(logits, labels) if num_classes > 5 else None,
        class_samples=np.bincount(labels, minlength=num_classes).tolist(),
        class_right=np.bincount(labels[correct_mask], minlength=num_classes).tolist(),
        confusions=_count_top_confusions(labels[~correct_mask], predicted[~correct_mask]),
        calibration=_compute_calibration_bins(softmax(logits).max(1), correct_mask),
    )


def _compute_top5_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    top5_classes = np.argpartition(-logits, 4, axis=1)[:, :5]
    return float((top5_classes == labels[:, None]).any(1).mean())


def _count_top_confusions(labels: np.ndarray, predicted: np.ndarray) -> list[tuple[int, int, int]]:
    pairs, counts = np.unique(np.stack([labels, predicted], 1), axis=0, return_counts=True)
    top_indices = np.argsort(-counts, kind="stable")[:_MAX_CONFUSION_PAIRS]
    return [(int(pairs[index, 0]), int(pairs[index, 1]), int(counts[index])) for index in top_indices]


def _compute_calibration_bins(confidence: np.ndarray, correct_mask: np.ndarray) -> list[tuple[int, float, float]]:
    bin_indices = find_calibration_bins(confidence)
    bins = []
    for bin_index in np.unique(bin_indices):
        bin_mask = bin_indices == bin_index
        mean_confidence, accuracy = _round_to_significant_digits(
            np.array([confidence[bin_mask].mean(), correct_mask[bin_mask].mean()])
        )
        bins.append((int(bin_mask.sum()), mean_confidence, accuracy))
    return bins


def _round_to_significant_digits(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def _translate_images(images: Tensor, pixels: int) -> Tensor:
    return functional.pad(images, (pixels, 0, pixels, 0), "replicate")[..., : images.shape[2], : images.shape[3]]


def _rotate_images(images: Tensor, degrees: int) -> Tensor:
    # Import lazily, because importing torchvision takes over a second.
    from torchvision.transforms.v2.functional import InterpolationMode, rotate

    # Subtract the mean before rotating, so that the corners are filled with gray instead of black.
    mean = images.mean((2, 3), keepdim=True)
    return rotate(images - mean, degrees, InterpolationMode.BILINEAR) + mean


def _add_gaussian_noise(images: Tensor, std: float) -> Tensor:
    return images + 255 * std * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))


def _scale_contrast(images: Tensor, contrast: float) -> Tensor:
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast)


PERTURBATIONS: dict[Perturbation, Callable[[Tensor], Tensor]] = {
    Perturbation.NONE: lambda images: images,
    Perturbation.TRANSLATE_1: partial(_translate_images, pixels=1),
    Perturbation.TRANSLATE_2: partial(_translate_images, pixels=2),
    Perturbation.TRANSLATE_4: partial(_translate_images, pixels=4),
    Perturbation.HFLIP: lambda images: images.flip(3),
    Perturbation.ROTATE_15: partial(_rotate_images, degrees=15),
    Perturbation.ROTATE_90: partial(_rotate_images, degrees=90),
    Perturbation.GAUSSIAN_NOISE: partial(_add_gaussian_noise, std=0.1),
    Perturbation.HALF_CONTRAST: partial(_scale_contrast, contrast=0.5),
}


def measure_perturbed_accuracy(request: TrialRequest, device: torch.device) -> tuple[dict[Perturbation, float], int]:
    """Return the accuracy of the trial's checkpoint under each perturbation, and the test image count."""
    trial = request.trial
    dataset = Dataset(request.dataset_directory, request.folds, request.metric, request.exposure)
    spec = ModelInstanceSpec(
        trial.model, get_model_input_shape(dataset.info.input_shape, trial.recipe), dataset.info.outputs
    )
    path = get_checkpoint_path(request.run_directory, trial.name)
    predictor = Predictor.load(path, load_model_entry(trial.model), spec, FP32, device)
    test_indices = dataset.get_split(trial.fold).test[:MAX_ROBUSTNESS_SAMPLES]
    pixels = torch.from_numpy(dataset.inputs[test_indices]).permute(0, 3, 1, 2).float()
    seed_everything(trial.seed)  # Some models are also stochastic in eval mode.
    scores = {}
    for perturbation, perturb_fn in PERTURBATIONS.items():
        perturbed = perturb_fn(pixels).clamp(0, 255).permute(0, 2, 3, 1)
        scores[perturbation] = ACCURACY.compute_score(
            predictor.predict_outputs(perturbed.contiguous().numpy()), dataset.targets[test_indices]
        )
    return scores, len(test_indices)


def measure_layer_signals(model: nn.Module, task: Task, inputs: Tensor, targets: Tensor) -> list[LayerSignal]:
    """Return the RMS of each weight layer's output, and of the loss gradient with respect to that output."""
    outputs: list[Tensor] = []
    hooks = [layer.register_forward_hook(lambda _, __, out: outputs.append(out)) for layer in list_weight_layers(model)]
    model.eval()
    loss = task.compute_loss(model(inputs), targets)
    for hook in hooks:
        hook.remove()
    return [
        LayerSignal(activation=_compute_rms(output), gradient=_compute_rms(gradient))
        for output, gradient in zip(outputs, torch.autograd.grad(loss, outputs), strict=True)
    ]


def _compute_rms(values: Tensor) -> float:
    return float(values.detach().cpu().double().square().mean().sqrt())


def evaluate_perturbed_images(
    request: TrialRequest, device: torch.device, progress_callback: ProgressCallback
) -> tuple[dict[Perturbation, float], int]:
    with convert_to_worker_error(), preserve_torch_settings():
        return measure_perturbed_accuracy(request, device)
