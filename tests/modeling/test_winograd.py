"""Winograd convolution, compared with direct convolution."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench import Recipe
from bench.device import CPU
from bench.modeling import winograd
from bench.recipes import resolution

INPUT_SHAPE = (32, 4, 4)


def compute_outputs_and_gradients(forward, model, inputs):
    outputs = forward(inputs)
    gradient = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    return outputs, *torch.autograd.grad(outputs, [inputs, *model.parameters()], gradient)


def assert_matches_direct_convolution(model, inputs):
    actual_tensors = compute_outputs_and_gradients(winograd.with_winograd(model), model, inputs)
    expected_tensors = compute_outputs_and_gradients(model, model, inputs)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= 3e-4 * expected.norm()
        assert actual.is_contiguous() == expected.is_contiguous()


# An axis is (input size, kernel_size size, padding).
axes = st.tuples(st.integers(1, 8), st.integers(1, 5), st.integers(0, 2))
valid_axes = axes.filter(lambda axis: axis[1] <= axis[0] + 2 * axis[2] <= 10)


@pytest.mark.integration
@given(valid_axes, valid_axes, st.booleans(), st.sampled_from([torch.contiguous_format, torch.channels_last]))
def test_outputs_and_gradients_match_direct_convolution(height_axis, width_axis, bias, memory_format):
    torch.manual_seed(0)
    size, kernel_size, padding = zip(height_axis, width_axis, strict=True)
    layer = nn.Conv2d(32, 40, kernel_size, padding=padding, bias=bias).to(memory_format=memory_format)
    assert (winograd.find_unsupported_reason(layer, (32, *size), 32) is None) == (max(kernel_size) > 1)
    assert_matches_direct_convolution(
        layer, torch.randn(32, 32, *size).contiguous(memory_format=memory_format).requires_grad_()
    )


@pytest.mark.parametrize("image_size", range(1, 9))
@pytest.mark.parametrize("options", [{"padding": "same"}, {"padding": 1, "padding_mode": "replicate"}])
def test_output_supports_in_place_activation(image_size, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(32, 32, 3, **options), nn.SiLU(inplace=True))
    inputs = torch.randn(32, 32, image_size, image_size, requires_grad=True)
    assert "WinogradConv" in winograd.with_winograd(model[0])(inputs).grad_fn.name()
    assert_matches_direct_convolution(model, inputs)


@pytest.mark.parametrize(
    "options,input_shape,batch_size",
    [
        ({"stride": 2}, INPUT_SHAPE, 32),
        ({"dilation": 2}, INPUT_SHAPE, 32),
        ({"groups": 2}, (64, 4, 4), 32),
        ({}, (32, 9, 4), 32),
        ({}, (8, 4, 4), 32),
        ({}, INPUT_SHAPE, 8),
    ],
)
def test_unsupported_layer_uses_direct_convolution(options, input_shape, batch_size):
    layer = nn.Conv2d(input_shape[0], 64, 3, padding=1, **options)
    inputs = torch.randn(batch_size, *input_shape)
    assert "at most 8 x 8" in winograd.find_unsupported_reason(layer, input_shape, batch_size)
    assert torch.equal(winograd.with_winograd(layer)(inputs), layer(inputs))


def test_checkpointed_layer_matches_direct_convolution():
    class CheckpointedConv(nn.Conv2d):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=False)

    assert_matches_direct_convolution(CheckpointedConv(32, 32, 3), torch.randn(32, *INPUT_SHAPE, requires_grad=True))


@pytest.mark.parametrize(
    "amp_dtype,allow_winograd,expected_mode",
    [(None, True, "winograd"), (None, False, "fp32"), (torch.bfloat16, True, "amp")],
)
def test_winograd_is_selected_only_without_amp(monkeypatch, amp_dtype, allow_winograd, expected_mode):
    monkeypatch.setattr(resolution, "get_amp_dtype", lambda device: amp_dtype)
    assert resolution.select_training_mode(Recipe(), CPU, 1000, 10**8, allow_winograd).name == expected_mode


def build_cnn(input_shape, outputs):
    layers = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(32, 32, 3), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 36, outputs))


@pytest.fixture(scope="module")
def mode_sweep_run(shared_run):
    options = {"set": "mode=fp32,winograd", "recipe": "plain", "epochs": 1, "time_budget": 0.01}
    return shared_run([build_cnn, "linear"], measure="speed,accuracy", **options)


def test_winograd_training_approximates_fp32(mode_sweep_run):
    fp32_trial, winograd_trial = (
        trial for trial in mode_sweep_run.results.trials.values() if trial.model == "build_cnn"
    )
    assert (fp32_trial.mode, winograd_trial.mode, winograd_trial.fallback) == ("fp32", "winograd", None)
    assert winograd_trial.curve[0].val_loss == pytest.approx(fp32_trial.curve[0].val_loss, rel=0.01)
    assert winograd_trial.curve[0].val_loss != fp32_trial.curve[0].val_loss  # The kernels round differently.


def test_winograd_benchmark_reports_speedup(mode_sweep_run):
    throughput = mode_sweep_run.throughput.query("mode == 'winograd'").set_index("model")
    assert (throughput.speedup["build_cnn"] > 0).all()


def test_winograd_benchmark_is_unsupported_without_convolutions(mode_sweep_run):
    throughput = mode_sweep_run.throughput.query("mode == 'winograd'").set_index("model")
    assert throughput.status["linear"].str.contains("at most 8 x 8").all()
