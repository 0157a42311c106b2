"""Training updates every parameter and preserves the model's hooks and weight constraints."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import constrained_models
from bench import Recipe
from bench.config.modes import FP32
from bench.config.specs import ModelInstanceSpec
from bench.device import CPU
from bench.modeling.building import build_model
from bench.modeling.preprocessing import WhiteningPreprocessor, merge_preprocessor
from bench.modeling.probing import inspect_weight_usage
from bench.modeling.weights import read_tensors
from bench.registry import lookup
from bench.reporting.overview import ReportData, build_results_table
from bench.reporting.scores import describe_model_costs
from bench.storage.run_directory import get_checkpoint_path
from bench.training import loop
from bench.training.optimizers import OptimizerGroup
from steps import make_random_images
from trials import make_trial_requests, train_in_process

pytestmark = pytest.mark.usefixtures("no_html_report", "in_process_model_stats")


def train_and_reload(request):
    """Run the trial of `request`, and return a new model with the checkpoint's weights and the trial record."""
    record = train_in_process(request)
    weights, _ = read_tensors(get_checkpoint_path(request.run_directory, record.name))
    spec = request.trial.model
    input_shape = weights["first.weight"].shape[1:] if request.trial.dataset != "digits" else (1, 8, 8)
    instance_spec = ModelInstanceSpec(spec, tuple(input_shape), 10 if request.trial.dataset == "digits" else 1)
    model = build_model(lookup.load_model_entry(spec), instance_spec, adapt=False)
    model.load_state_dict(weights)
    return model.eval(), record


@pytest.mark.parametrize("recipe,overrides", [("tuned", []), ("low-rank", ["rank=4"])], ids=["tuned", "low-rank"])
@pytest.mark.parametrize("target", ["first", "hidden"])
@pytest.mark.parametrize("name", ["GradientMask", "ForwardMask", "Clamped", "ClampedLater", "Pruned", "SpectralNorm"])
@pytest.mark.integration
def test_checkpoint_satisfies_constraint(tmp_path, name, target, recipe, overrides):
    options = {"recipe": recipe, "set": [f"target={target}", *overrides]}
    (request,) = make_trial_requests(
        tmp_path, models=getattr(constrained_models, name), dataset="digits", epochs=1, **options
    )
    model, _ = train_and_reload(request)
    assert model.is_satisfied()


@pytest.mark.parametrize("name", ["GradientMask", "Clamped"])
@pytest.mark.integration
def test_tabular_checkpoint_satisfies_constraint(tmp_path, house_table, name):
    options = {"dataset": house_table, "target": "price", "epochs": 3}
    request = make_trial_requests(tmp_path, models=getattr(constrained_models, name), **options)[0]
    model, record = train_and_reload(request)
    assert model.is_satisfied()
    assert record.trained_params == record.params


@pytest.mark.integration
def test_cnn_recipe_preserves_filter_mask(tmp_path):
    (request,) = make_trial_requests(tmp_path, models=constrained_models.MaskedCnn, dataset="digits", epochs=1)
    model, record = train_and_reload(request)
    assert model.is_satisfied()
    assert record.test_score > 0.7


def test_module_instance_preserves_gradient_hooks(run):
    model = run(constrained_models.GradientMask((1, 8, 8), 10), epochs=1).model().module
    assert model.is_satisfied()


@pytest.fixture(scope="module", params=["images", "table"])
def default_recipe_run(request, shared_run, house_table):
    dataset_options = (
        {"dataset": (make_random_images(400, 16, 16), np.arange(400) % 4)}
        if request.param == "images"
        else {"dataset": house_table, "target": "price"}
    )
    return shared_run("mlp", epochs=3, no_boosting=True, **dataset_options)


def test_default_recipe_trains_all_parameters(default_recipe_run):
    summary = default_recipe_run.summary
    assert summary.trained_params[0] == summary.params[0] == default_recipe_run.sizes.trained_params[0]


def test_default_recipe_produces_full_rank_weights(default_recipe_run):
    model = default_recipe_run.model().module
    input_weight, hidden_weight = model[1].weight, model[4].weight
    assert torch.linalg.matrix_rank(hidden_weight.double(), rtol=1e-5) == 512
    assert torch.linalg.matrix_rank(input_weight.double(), rtol=1e-6) == input_weight.shape[1]


def test_low_rank_report_shows_trained_and_total_parameters(run):
    trial_groups = ReportData([run("mlp", recipe="low-rank", epochs=1)]).trial_groups
    assert "has 596,490 parameters (219,658 trained)" in describe_model_costs(trial_groups, [])[0]
    assert "219,658 trained" in str(build_results_table(trial_groups, [], []))


@pytest.mark.integration
@pytest.mark.parametrize("overrides,expected_epoch", [({}, 5), ({"detail_fraction": 0.0}, 1)])
def test_best_epoch_is_never_before_detail_stage(tmp_path, monkeypatch, overrides, expected_epoch):
    monkeypatch.setattr(loop, "_is_last_epoch_best", lambda *_: False)  # Select the first eligible epoch.
    (request,) = make_trial_requests(
        tmp_path, models="mlp", dataset="digits", epochs=5, set={"width": 16, "components": 20, **overrides}
    )
    assert train_in_process(request).best_epoch == expected_epoch


@given(
    st.integers(2, 7), st.integers(2, 7), st.sampled_from([1, 3]), st.integers(0, 5), st.integers(0, 40), st.booleans()
)
def test_merged_whitening_is_equivalent_and_well_conditioned(
    height, width, channels, frequencies, components, has_bias
):
    torch.manual_seed(0)
    pixels = torch.from_numpy(make_random_images(300, height, width, channels))
    feature_count = height * width * channels
    layer = nn.Linear(feature_count, feature_count, has_bias)
    recipe = Recipe(inputs="whiten", frequencies=frequencies, components=components, detail_fraction=0.2)
    preprocessor = WhiteningPreprocessor(pixels, recipe, layer)
    preprocessor.guard_weight()
    identity = torch.eye(feature_count)
    layer.leading.data = identity[:, : layer.leading.shape[1]]
    if preprocessor.detail:
        layer.detail.data = identity[:, layer.leading.shape[1] :]
    expected = layer(preprocessor(pixels).flatten(1))
    merged_preprocessor = merge_preprocessor(preprocessor, layer, (channels, height, width))
    torch.testing.assert_close(layer(merged_preprocessor(pixels).flatten(1)), expected, atol=1e-4, rtol=0)
    assert torch.linalg.cond(layer.weight) < 3  # The inputs are white noise, so the transform is nearly orthogonal.


def test_centering_equals_training_on_centered_inputs():
    torch.manual_seed(0)
    layer = nn.Linear(5, 3)
    inputs = torch.randn(16, 5) + 4
    mean = inputs.mean(0)
    centered_layer = copy.deepcopy(layer)
    centered_layer.bias.data += layer.weight.data @ mean
    recipe = Recipe(optimizer="adam", centering=True)
    optimizers = OptimizerGroup(layer.parameters(), recipe, FP32, CPU, inspect_weight_usage(layer, (5,)))
    optimizers.centering.running_means[0].copy_(mean)
    reference_optimizer = torch.optim.Adam(centered_layer.parameters(), 0.01)
    for _ in range(5):
        layer(inputs).square().sum().backward()
        optimizers.step(torch.tensor([0.01, 0.0]))
        centered_layer(inputs - mean).square().sum().backward()
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    torch.testing.assert_close(layer(inputs), centered_layer(inputs - mean), atol=1e-4, rtol=0)
