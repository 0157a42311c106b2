"""The numerics check detects faults in an optimized mode, and has no false positives."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from bench.config.modes import AMP
from bench.errors import OptimizedModeError
from bench.modeling.preprocessing import Preprocessor
from bench.registry.lookup import get_model_registry
from bench.tasks import CLASSIFICATION
from bench.training import numerics
from bench.training.numerics import PassSpec, check_pass, check_step
from simulated_gpu import GPU_SPECS, MAC, simulate_gpu
from steps import INPUT_SHAPE, make_step, make_test_workload


def is_channels_last_batch(images):
    """Return False for probe batches (at most 2 samples), where a fault would only disable channels-last."""
    return len(images) > 2 and not images.is_contiguous()


class FaultyModel(nn.Module):
    """Scales its outputs, or the gradients of its first layer, if the input is channels-last."""

    def __init__(self, output_factor=1.0, gradient_factor=1.0, zero_head=False):
        super().__init__()
        self.output_factor = output_factor
        self.gradient_factor = gradient_factor
        self.conv = nn.Conv2d(3, 8, 3)
        self.dropout = nn.Dropout()
        self.head = nn.Linear(8, 4)
        if zero_head:
            nn.init.zeros_(self.head.weight)

    def forward(self, images):
        is_faulty = is_channels_last_batch(images)
        features = self.conv(images)
        if is_faulty and features.requires_grad:
            features.register_hook(lambda gradient: gradient * self.gradient_factor)
        return self.head(self.dropout(features.relu().mean((2, 3)))) * (self.output_factor if is_faulty else 1)


@pytest.mark.parametrize(
    "fault,message",
    [
        ({"output_factor": 1.005}, r"the outputs differ from those of the reference implementation by 0\.5%"),
        (
            {"gradient_factor": 1.05},
            r"the gradients of layer conv differ from those of the reference implementation by 5\.0%",
        ),
        ({"gradient_factor": 0.0, "zero_head": True}, "the gradients of layer conv differ"),
        ({"gradient_factor": torch.nan}, "the gradients of layer conv are not finite"),
    ],
    ids=["outputs", "gradients", "zero-initialized head", "nan"],
)
def test_small_fault_is_detected_in_fp32(fault, message):
    with pytest.raises(OptimizedModeError, match=message):
        check_step(make_step("mlp", model=FaultyModel(**fault)))


@pytest.mark.integration
def test_model_without_fault_passes_in_amp(cuda):
    check_step(make_step("mlp", "amp", cuda, FaultyModel()))


@pytest.mark.integration
@pytest.mark.parametrize(
    "fault",
    [{"output_factor": 1.2}, {"gradient_factor": 0.0}, {"gradient_factor": 2.0}, {"gradient_factor": torch.inf}],
    ids=["outputs", "zero gradients", "doubled gradients", "infinite gradients"],
)
def test_fault_is_detected_in_amp(cuda, fault):
    with pytest.raises(OptimizedModeError):
        check_step(make_step("mlp", "amp", cuda, FaultyModel(**fault)))


@pytest.mark.integration
@pytest.mark.simulated_gpu
def test_default_kernels_pass_on_mps():
    with simulate_gpu(MAC) as gpu:
        check_step(make_step("cnn", "amp", gpu.device))


@pytest.mark.integration
@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    "module,message",
    [
        ("modeling.optimization", "gradients of layer|not large enough"),
        ("training.optimizers", "updates"),
        ("training.step", "buffer size"),
    ],
    ids=["channels-last", "fused optimizer", "on-device indexing"],
)
def test_faulty_mps_kernel_is_detected(monkeypatch, module, message):
    monkeypatch.setattr(f"bench.{module}.uses_fast_kernels", lambda mode, device: True)
    with simulate_gpu(MAC) as gpu, pytest.raises((OptimizedModeError, RuntimeError), match=message):
        check_step(make_step("cnn", "amp", gpu.device))


class EdgeCaseModel(nn.Module):
    """Combines valid patterns that could cause a false positive or an error in the check."""

    def __init__(self):
        super().__init__()
        self.conv = nn.utils.weight_norm(nn.Conv2d(3, 8, 3))  # Does not support deepcopy.
        self.recurrent = nn.GRU(8, 8, 2, dropout=0.5, batch_first=True)
        self.unused = nn.Linear(1, 1)
        self.head = nn.Linear(8, 4)
        if hasattr(torch.jit, "script"):  # The latest torch has no TorchScript.
            self.head = torch.jit.script(self.head)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, images):
        sequence = functional.dropout(self.conv(images), 0.5).flatten(2).transpose(1, 2)  # Also active in eval mode.
        sequence = sequence * (1 + (random.random() < 0.5))
        return self.scale * self.head(self.recurrent(sequence)[0][:, -1])


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("model_name", ["edge cases", *get_model_registry()])
def test_check_of_valid_model_has_no_side_effects(model_name):
    model = EdgeCaseModel() if model_name == "edge cases" else get_model_registry()[model_name].build(INPUT_SHAPE, 4)
    step = make_step("mlp", model=model)
    initial_state = step.clone_state()
    addresses = [weight.data_ptr() for weight in step.model.parameters()]
    rng_states = random.getstate(), torch.get_rng_state().tolist()
    check_step(step)
    torch.testing.assert_close(step.get_state_tensors(), initial_state, atol=0, rtol=0)
    assert [weight.data_ptr() for weight in step.model.parameters()] == addresses
    assert (random.getstate(), torch.get_rng_state().tolist()) == rng_states
    assert all(layer.training for layer in step.model.modules())
    assert all(weight.grad is None for weight in step.model.parameters())


@pytest.mark.integration
@pytest.mark.simulated_gpu
@settings(max_examples=25)
@given(
    gpu_spec=st.sampled_from(list(GPU_SPECS.values())),
    width=st.sampled_from([2, 8, 16]),
    depth=st.integers(0, 3),
    activation=st.sampled_from([nn.ReLU, nn.GELU, nn.Sigmoid]),
    norm=st.sampled_from([nn.Identity, nn.BatchNorm2d, lambda width: nn.GroupNorm(1, width)]),
    optimizer=st.sampled_from(["sgd", "adam", "muon"]),
)
def test_amp_rounding_error_passes(gpu_spec, width, depth, activation, norm, optimizer):
    torch.manual_seed(width + depth)
    layers = [nn.Conv2d(3, width, 3, padding=1)]
    for _ in range(depth):
        layers += [norm(width), activation(), nn.MaxPool2d(2), nn.Dropout(), nn.Conv2d(width, width, 3, padding=1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4))
    with simulate_gpu(gpu_spec) as gpu:
        check_step(make_step("cnn", "amp", gpu.device, model, optimizer=optimizer))


def test_layer_norm_passes_in_cpu_bfloat16(monkeypatch):
    monkeypatch.setattr("bench.device.get_amp_dtype", lambda device: torch.bfloat16)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    batch = torch.randn(10_000, 8)
    targets = torch.zeros(10_000, dtype=torch.int64)
    check_pass(PassSpec(model, model, Preprocessor(), AMP, batch, targets, CLASSIFICATION.compute_loss))


def test_check_halves_batch_after_out_of_memory(monkeypatch):
    batch_sizes = []
    run_reference_pass = numerics._run_reference_pass

    def run_with_memory_limit(pass_spec, *arguments):
        batch_sizes.append(len(pass_spec.batch))
        if len(pass_spec.batch) > 8:
            raise torch.OutOfMemoryError
        return run_reference_pass(pass_spec, *arguments)

    monkeypatch.setattr(numerics, "_run_reference_pass", run_with_memory_limit)
    with pytest.raises(OptimizedModeError):
        check_step(make_step("mlp", model=FaultyModel(gradient_factor=2.0), batch_size=32))
    assert batch_sizes[:4] == [32, 16, 8, 8]


def test_untrained_model_does_not_overflow_float16_in_inference(cuda, monkeypatch):
    """BatchNorm without running statistics is an identity, so the activations would grow with each layer."""
    monkeypatch.setattr("bench.device.get_amp_dtype", lambda device: torch.float16)
    layers = [layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8))]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight, std=10)
    workload = make_test_workload(nn.Sequential(*layers), (8,), 8, "inference", "amp", 1, cuda)
    workload.check()
    assert workload.call().isfinite().all()
