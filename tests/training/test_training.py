"""The training step and the training loop: precision, checkpoint selection, resuming, seeding and divergence."""

import copy
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench.config.modes import AMP
from bench.modeling.optimization import move_to_device
from bench.modeling.preprocessing import ImageNormalizer
from bench.modeling.weights import read_tensors, write_tensors
from bench.tasks import ACCURACY, RMSE
from bench.training.loop import TrainingHistory, ValidationResult, train_model
from steps import CPU, make_step

pytestmark = pytest.mark.usefixtures("no_html_report")


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
def test_step_matches_standard_pytorch_loop(optimizer_name):
    step = make_step("mlp", optimizer=optimizer_name, momentum=0.9, weight_decay=0.0, centering=False)
    step.model.eval()  # Disable dropout.
    reference_model = copy.deepcopy(step.model)
    if optimizer_name == "sgd":
        optimizer = torch.optim.SGD(reference_model.parameters(), momentum=0.9, nesterov=True)
    else:
        optimizer = torch.optim.AdamW(reference_model.parameters(), weight_decay=0)
    for batch_indices, learning_rates in zip(step.epoch_indices, step.lr_schedule, strict=True):
        images, targets = step.loader.load_batch(batch_indices)
        optimizer.param_groups[0]["lr"] = learning_rates[0].item()
        outputs = reference_model((images.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
        nn.functional.cross_entropy(outputs, targets, label_smoothing=step.recipe.label_smoothing).backward()
        optimizer.step()
        optimizer.zero_grad()
        step()
    torch.testing.assert_close(step.model.state_dict(), reference_model.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("model_name", ["mlp", "cnn"])
def test_amp_loss_is_close_to_fp32_loss(monkeypatch, model_name, dtype):
    monkeypatch.setattr("bench.device.get_amp_dtype", lambda _: dtype)
    losses = {}
    for mode in ("fp32", "amp"):
        step = make_step(model_name, mode)
        for _ in range(4):
            step()
        losses[mode] = step.loss_sum.item()
    assert losses["amp"] == pytest.approx(losses["fp32"], rel=0.1)
    assert losses["amp"] != losses["fp32"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("model_name", ["mlp", "cnn"])
def test_gradient_scaler_is_enabled_only_for_float16(monkeypatch, model_name, dtype):
    monkeypatch.setattr("bench.device.get_amp_dtype", lambda _: dtype)
    assert make_step(model_name, "amp").optimizers.scaler.is_enabled() == (dtype == torch.float16)


@pytest.mark.parametrize("shape", [(16, 1, 1), (16, 4, 1), (16, 1, 4), (16, 2, 2)])
@pytest.mark.parametrize("kernel_size,padding", [(3, 1), (5, 2), (7, 3), (1, "valid")])
def test_strided_conv_gradient_is_correct_for_tiny_bfloat16_inputs(shape, kernel_size, padding):
    torch.manual_seed(0)
    layer = nn.Conv2d(16, 16, kernel_size, 2, padding)
    images = torch.randn(40, *shape)
    (expected,) = torch.autograd.grad(layer(images).square().sum(), layer.weight)
    move_to_device(layer, ImageNormalizer.create_unit_scaler(1), shape, AMP, CPU)
    assert layer.stride == (2, 2)
    for _ in range(5):
        torch.full((100_000,), float("nan"))  # Fill freed memory with NaN to expose reads of uninitialized memory.
        with torch.autocast("cpu", torch.bfloat16):
            outputs = layer(images)
        (actual,) = torch.autograd.grad(outputs.float().square().sum(), layer.weight)
        assert (actual - expected).abs().max() < 0.05 * expected.abs().max()


def run_training_loop(step, validate_fn, resume_file, metric=ACCURACY, digest="", progress_callback=lambda _: None):
    return train_model(step, validate_fn, metric, 0, TrainingHistory("fp32", digest), resume_file, progress_callback)


@pytest.mark.parametrize("keep,expected_epoch", [("best", 2), ("last", 4)])
def test_keep_selects_final_weights(tmp_path, keep, expected_epoch):
    step = make_step(keep=keep, optimizer="sgd", first_resolution=1.0)
    scores = iter([0.1, 0.9, 0.9, 0.2])
    weights_by_epoch = []

    def validate():
        weights_by_epoch.append(copy.deepcopy(step.model.state_dict()))
        return ValidationResult(1.0, next(scores))

    assert run_training_loop(step, validate, tmp_path / "state").best_epoch == expected_epoch
    torch.testing.assert_close(step.model.state_dict(), weights_by_epoch[expected_epoch - 1])


def test_best_epoch_minimizes_rmse_with_loss_as_tiebreaker(tmp_path):
    results = (ValidationResult(loss, score) for loss, score in [(1, 5), (3, 2), (2, 2), (1, 4)])
    step = make_step(optimizer="sgd", first_resolution=1.0)
    assert run_training_loop(step, lambda: next(results), tmp_path / "state", RMSE).best_epoch == 3


def train_with_resume_file(model_name, resume_file, digest="original", max_progress=1.0):
    """Train and return the weights and notes. Raise KeyboardInterrupt when the progress exceeds `max_progress`."""

    def check_progress(progress):
        if progress > max_progress:
            raise KeyboardInterrupt

    step = make_step(model_name, keep="last")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bench.training.loop._SAVE_AFTER_SECONDS", 0)
        history = run_training_loop(
            step, lambda: ValidationResult(1.0, 1.0), resume_file, digest=digest, progress_callback=check_progress
        )
    return step.model.state_dict(), history.notes


@pytest.fixture(scope="module", params=["mlp", pytest.param("cnn", marks=pytest.mark.integration)])
def interrupted_trial(request, tmp_path_factory):
    """Return the resume file of an interrupted trial, and the weights of the same trial without interruption."""
    directory = tmp_path_factory.mktemp("resume")
    expected_weights, _ = train_with_resume_file(request.param, directory / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_with_resume_file(request.param, directory / "interrupted", max_progress=0.6)
    return SimpleNamespace(
        model_name=request.param, resume_file=directory / "interrupted", expected_weights=expected_weights
    )


@pytest.fixture
def resume_file(interrupted_trial, tmp_path):
    return shutil.copyfile(interrupted_trial.resume_file, tmp_path / "state")


def test_resumed_trial_matches_uninterrupted_trial(interrupted_trial, resume_file):
    weights, notes = train_with_resume_file(interrupted_trial.model_name, resume_file)
    assert notes[0].startswith("Resumed after epoch")
    torch.testing.assert_close(weights, interrupted_trial.expected_weights, atol=0, rtol=0)


def test_resume_file_with_other_digest_is_ignored(interrupted_trial, resume_file):
    _, notes = train_with_resume_file(interrupted_trial.model_name, resume_file, digest="modified")
    assert notes == []


def test_corrupt_resume_file_is_ignored(interrupted_trial, resume_file):
    resume_file.write_bytes(resume_file.read_bytes()[:-400] + b"\x01" * 400)
    weights, notes = train_with_resume_file(interrupted_trial.model_name, resume_file)
    assert notes == []
    torch.testing.assert_close(weights, interrupted_trial.expected_weights, atol=0, rtol=0)


def test_resume_file_is_not_memory_mapped_after_reading(tmp_path):
    """Windows cannot replace or delete a memory-mapped file."""
    write_tensors(tmp_path / "state", {"weight": torch.ones(1000)}, {})
    tensors, _ = read_tensors(tmp_path / "state")
    with (tmp_path / "state").open("r+b") as file:
        file.seek(-4000, os.SEEK_END)
        file.write(bytes(4000))
    assert tensors["weight"].sum() == 1000


def test_validation_loss_depends_only_on_seed(run):
    losses = run("cnn,mlp", seeds="0,1", epochs=1, set="width=16").curves.set_index("trial").val_loss
    (single_trial_loss,) = run("mlp", seeds="1", epochs=1, set="width=16").curves.val_loss
    assert losses["mlp-seed1"] == single_trial_loss != losses["mlp-seed0"]


def test_nan_loss_is_reported_as_divergence(run):
    result = run("mlp-256", recipe="plain", set="lr=1e30", epochs=2)
    assert result.summary.status[0].startswith("diverged")
    assert result.summary.test_score.isna().all()
    assert result.failures


def test_nan_weights_fail_only_their_trial(run):
    def build_nan_model(input_shape, outputs):
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, outputs), nn.Identity())
        model[2].unused = nn.Linear(1, 1)
        nn.init.constant_(model[2].unused.weight, float("nan"))
        return model

    statuses = run([build_nan_model, "linear"], epochs=1).summary.set_index("model").status
    assert statuses["build_nan_model"].startswith("diverged")
    assert statuses["linear"] == "ok"
