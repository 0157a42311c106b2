"""Low-rank factorization of hidden layers."""

import pytest
import torch
from torch import nn

from bench.modeling.probing import inspect_weight_usage
from bench.modeling.reparameterization import factorize_layers, list_hidden_linear_layers, merge_factors


def factorize_hidden_layers(model, in_features, rank):
    standard_layers = inspect_weight_usage(model, (in_features,)).standard_layers
    factorize_layers(list_hidden_linear_layers(model, standard_layers), rank)


def build_mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.Linear(32, 16), nn.Linear(16, 64))


@pytest.fixture
def factorized_mlp():
    model = build_mlp()
    factorize_hidden_layers(model, in_features=64, rank=8)
    return model


def test_only_wide_hidden_layers_are_factorized(factorized_mlp):
    factor_names = [name for name, _ in factorized_mlp.named_parameters() if name.endswith(("up", "down"))]
    assert factor_names == ["2.down", "2.up"]


def test_merged_weights_reproduce_factorized_outputs(factorized_mlp):
    inputs = torch.randn(5, 64)
    expected = factorized_mlp(inputs)
    merge_factors(factorized_mlp)
    restored_model = build_mlp()
    restored_model.load_state_dict(factorized_mlp.state_dict(), strict=True)
    torch.testing.assert_close(restored_model(inputs), expected)


def test_merged_weight_has_requested_rank(factorized_mlp):
    merge_factors(factorized_mlp)
    assert torch.linalg.matrix_rank(factorized_mlp[2].weight) == 8


def test_tied_and_frozen_layers_are_not_factorized():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(5)))
    model[1].weight = model[2].weight
    model[3].requires_grad_(False)
    original_keys = list(model.state_dict())
    factorize_hidden_layers(model, in_features=32, rank=4)
    assert list(model.state_dict()) == original_keys


@pytest.fixture(scope="module", params=[(0, 1024 * 512), (96, 96 * (1024 + 512))], ids=["full-rank", "rank-96"])
def mlp_run_and_hidden_weight_count(request, shared_run):
    rank, hidden_weight_count = request.param
    return shared_run("mlp", epochs=1, set={"rank": rank}), hidden_weight_count


def test_trained_parameter_count_includes_factors(mlp_run_and_hidden_weight_count):
    mlp_run, hidden_weight_count = mlp_run_and_hidden_weight_count
    other_param_count = 64 * 1024 + 1024 + 512 + 512 * 10 + 10
    expected_count = other_param_count + hidden_weight_count
    assert mlp_run.summary.trained_params[0] == mlp_run.sizes.trained_params[0] == expected_count


def test_checkpoint_has_merged_weight_shape(mlp_run_and_hidden_weight_count):
    mlp_run, _ = mlp_run_and_hidden_weight_count
    assert mlp_run.model().module[4].weight.shape == (512, 1024)
