"""Optimizations and probes must not change results. The reference is an eager PyTorch loop on generated models."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import bench
from bench import Recipe
from bench.config.modes import FP32, WINOGRAD
from bench.config.specs import ModelInstanceSpec, ModelSpec
from bench.device import CPU
from bench.modeling import winograd
from bench.modeling.adapters import adapt_outputs
from bench.modeling.layers import use_fast_dropout
from bench.modeling.optimization import move_to_device
from bench.modeling.probing import inspect_weight_usage
from bench.tasks import CLASSIFICATION
from bench.training.numerics import check_step
from bench.training.step import BatchLoader, TrainStep
from steps import make_random_images, make_standardizer, make_test_workload

WIDTH = 32  # The minimum channel count for Winograd convolution.
INPUT_SHAPE = (3, 4, 4)


class Block(nn.Module):
    """A convolution with the coding pattern that `behavior` names."""

    def __init__(self, behavior, shared_conv):
        super().__init__()
        self.behavior = behavior
        self.conv = shared_conv if behavior == "shared_module" else nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.pointwise = nn.Conv2d(WIDTH, WIDTH, 1)
        self.norm = nn.BatchNorm2d(WIDTH)
        self.call_count = 0
        if behavior == "shared_weight":
            self.conv.weight = shared_conv.weight

    def register_hooks(self):
        if self.behavior == "forward_hook":
            self.conv.register_forward_hook(
                lambda _, __, features: features.view(len(features), -1).tanh().view_as(features)
            )
        if self.behavior == "gradient_hook":
            self.conv.weight.register_hook(lambda gradient: gradient.reshape(-1).clamp(-0.01, 0.01).view_as(gradient))

    def forward(self, features):
        outputs = self.conv(features)
        match self.behavior:
            case "view":
                return outputs.view(len(features), -1).relu().view_as(features)
            case "view_in_training":
                return outputs.view(-1).view_as(features) if self.training else outputs
            case "weight_view":
                return outputs * self.conv.weight.view(WIDTH, -1).norm(dim=1).view(-1, 1, 1)
            case "activation_hook" if outputs.requires_grad:
                outputs.register_hook(lambda gradient: 0.5 * gradient)
            case "in_place":
                outputs += features
                return outputs.relu_()
            case "aliased_in_place":
                outputs.flatten(1)[:, ::2] *= 0.5  # `flatten` copies a channels-last tensor.
            case "as_strided":
                return outputs.as_strided(features.shape, (WIDTH * 16, 16, 1, 4)).contiguous()
            case "stride_branch":
                return outputs * (1 if outputs.stride(-1) == 1 else 1.005)
            case "branch":
                return torch.cat([outputs, self.pointwise(features)], 1)[:, ::2].contiguous() + features
            case "batch_norm":
                return self.norm(outputs)
            case "call_counter":
                self.call_count += 1
                return outputs * (1 + self.call_count / 10)
            case "data_dependent_initialization" if self.training and not self.call_count:
                self.call_count = 1
                self.pointwise.bias.data -= outputs.detach().mean((0, 2, 3))
                return self.pointwise(outputs)
            case "data_dependent_initialization":
                return self.pointwise(outputs)
            case "clamp" if self.training:
                self.pointwise.weight.data.mul_(0.9).clamp_(min=0)
                return self.pointwise(outputs)
            case "checkpoint":
                return checkpoint(self.pointwise, outputs, use_reentrant=False)
            case "double_backward" if outputs.requires_grad:
                return outputs + torch.autograd.grad(outputs.square().mean(), features, create_graph=True)[0]
            case "vmap":
                return torch.vmap(self.conv)(outputs[None])[0]
        return outputs


BEHAVIORS = [
    *("none", "view", "view_in_training", "weight_view", "in_place", "aliased_in_place", "as_strided"),
    *("stride_branch", "forward_hook", "gradient_hook", "activation_hook", "shared_module", "shared_weight"),
    *("branch", "batch_norm", "call_counter", "data_dependent_initialization", "clamp", "checkpoint"),
    *("double_backward", "vmap"),
]


def generate_model(behaviors):
    torch.manual_seed(0)
    shared_conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
    blocks = [Block(behavior, shared_conv) for behavior in behaviors]
    for block in blocks:
        block.register_hooks()
    return nn.Sequential(nn.Conv2d(3, WIDTH, 1), shared_conv, *blocks, nn.Flatten(), nn.Linear(WIDTH * 16, 4))


def add_behavior_examples(test):
    for behavior in BEHAVIORS:
        test = example([behavior], WINOGRAD)(test)
    return test


@pytest.mark.integration
@settings(max_examples=30)
@add_behavior_examples
@given(st.lists(st.sampled_from(BEHAVIORS), min_size=1, max_size=4), st.sampled_from([FP32, WINOGRAD]))
def test_training_matches_reference_loop(behaviors, mode):
    model, reference = generate_model(behaviors), generate_model(behaviors)
    initial_state = copy.deepcopy(reference.state_dict())
    parameters = list(model.parameters())
    recipe = Recipe(optimizer="sgd", lr=0.01, batch_size=32)
    preprocessor = make_standardizer()

    adapt_outputs(model, ModelInstanceSpec(ModelSpec("net", ""), INPUT_SHAPE, 4))
    usage = inspect_weight_usage(model, INPUT_SHAPE)
    mode = FP32 if winograd.find_unsupported_reason(model, INPUT_SHAPE, 32) else mode
    move_to_device(model, preprocessor, INPUT_SHAPE, mode, CPU)
    batches = BatchLoader(make_random_images(96, 4, 4), np.arange(96), torch.arange(96) % 4, recipe, mode, CPU)
    step = TrainStep(model, preprocessor, batches, CLASSIFICATION, recipe, mode, usage)
    step.begin_epoch(0, 0)
    check_step(step)

    optimizer = torch.optim.SGD(reference.parameters(), 0.01)
    for batch_indices in step.epoch_indices:
        pixels, targets = batches.load_batch(batch_indices)
        inputs = (pixels.permute(0, 3, 1, 2).contiguous() / 255 - 0.5) / 0.25
        functional.cross_entropy(reference(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        step()
    assert all(current is original for current, original in zip(model.parameters(), parameters, strict=True))
    actual, expected = (
        torch.cat(
            [(tensor - initial_state[name]).flatten() for name, tensor in module.state_dict().items() if tensor.ndim]
        )
        for module in (model, reference)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("behavior,is_supported", [("branch", True), ("view", True), ("double_backward", False)])
def test_winograd_is_disabled_only_if_incompatible(behavior, is_supported):
    assert (winograd.find_unsupported_reason(generate_model([behavior]), INPUT_SHAPE, 32) is None) == is_supported


@pytest.mark.parametrize("behavior,is_supported", [("branch", True), ("view", False), ("double_backward", True)])
def test_channels_last_is_disabled_only_if_incompatible(behavior, is_supported):
    preprocessor = make_standardizer()
    notes = move_to_device(generate_model([behavior]), preprocessor, INPUT_SHAPE, FP32, CPU)
    assert preprocessor.channels_last == is_supported == (not notes)


@given(st.permutations(range(4)), st.booleans())
def test_fast_dropout_is_drop_in_replacement(dim_order, inplace):
    reference_layer, fast_layer = nn.Dropout(0.5, inplace), nn.Dropout(0.5, inplace)
    assert use_fast_dropout(fast_layer)
    assert type(fast_layer) is nn.Dropout
    inputs = [torch.ones(2, 3, 4, 5).permute(dim_order) for _ in range(2)]
    expected, actual = reference_layer(inputs[0]), fast_layer(inputs[1])
    assert actual.stride() == expected.stride()
    assert (actual is inputs[1]) == inplace
    assert actual.unique().tolist() == [0, 2]


class ViewCnn(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, WIDTH, 3), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3), nn.ReLU())
        self.head = nn.Linear(WIDTH * 16, num_classes)

    def forward(self, images):
        features = self.features(images)
        return self.head(features.view(len(features), -1))


@pytest.fixture(scope="module")
def view_cnn_run(shared_run):
    return shared_run(ViewCnn, measure="speed,accuracy", set="mode=fp32,winograd", epochs=1, time_budget=0.01)


def test_view_model_runs_in_each_mode_without_fallback(view_cnn_run):
    assert not view_cnn_run.failures
    assert view_cnn_run.summary.fallback.isna().all()
    assert (view_cnn_run.summary.test_score > 0.8).all()


def test_view_model_records_contiguous_format_note(view_cnn_run):
    records = [*view_cnn_run.results.trials.values(), *view_cnn_run.results.cases.values()]
    assert ["does not support channels-last" in record.notes[0] for record in records] == [True] * 6


class InPlaceInput(nn.Linear):
    def forward(self, inputs):
        inputs -= 0.5
        return super().forward(inputs)


@pytest.mark.parametrize("phase", ["train", "inference"])
def test_in_place_model_does_not_modify_timed_inputs(phase):
    workload = make_test_workload(InPlaceInput(6, 3), (6,), 3, phase)
    workload.check()
    if phase == "inference":
        assert torch.equal(workload.call(), workload.call())
        assert workload.compute_output_error() == 0


def build_precompiled(outputs):
    def raise_on_compile(graph, inputs):
        raise AssertionError("The backend of torch.compile was called in an eager mode")

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))
    model.forward = torch.compile(lambda images: model[1](images.flatten(1)), backend=raise_on_compile)
    return model


def test_precompiled_model_is_not_compiled_in_eager_mode(run, few_replicates, no_html_report):
    result = run(build_precompiled, measure="speed,accuracy,layers", modes="fp32", epochs=1, time_budget=0.01)
    assert not result.failures
    assert result.summary.fallback[0] is None
    assert len(bench.predict(result, np.zeros((8, 8), np.uint8))) == 1
