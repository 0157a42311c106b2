"""Optimizers and learning rate schedules."""

import pytest
import torch
from torch import nn

from bench import Recipe
from bench.training.optimizers import Muon, compute_lr_schedule, orthogonalize_matrix
from steps import make_step


def test_linear_schedule_warms_up_and_decays():
    recipe = Recipe(epochs=2, lr=1.0, schedule="linear", warmup=0.25)
    learning_rates = torch.cat([compute_lr_schedule(recipe, 4, epoch)[:, 0] for epoch in (0, 1)])
    assert learning_rates.tolist() == pytest.approx([0.5, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6])


def test_weight_decay_excludes_biases():
    step = make_step("mlp", optimizer="adamw", weight_decay=0.5)
    parameters = list(step.model.parameters())
    initial_values = [parameter.detach().clone() for parameter in parameters]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    step.optimizers.step(torch.tensor([0.1, 0.1]))
    decay_factors = [(new / old).mean().item() for new, old in zip(parameters, initial_values, strict=True)]
    assert decay_factors == pytest.approx([0.95, 1] * 3)


@pytest.mark.parametrize("optimizer,beta2", [("muon", 0.99), ("adamw", 0.999)])
def test_adam_beta2_is_lower_with_muon(optimizer, beta2):
    assert make_step(optimizer=optimizer).optimizers.torch_param_groups[0]["betas"] == (0.9, beta2)


@pytest.mark.parametrize("shape", [(16, 90), (90, 16)])
def test_orthogonalization_equalizes_singular_values_in_same_basis(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left_vectors, _, right_vectors = torch.linalg.svd(matrix, full_matrices=False)
    projected = left_vectors.T @ orthogonalize_matrix(matrix) @ right_vectors.T
    singular_values = projected.diag()
    torch.testing.assert_close(projected, singular_values.diag(), atol=1e-3, rtol=0)
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25


def test_muon_applies_orthogonal_update_to_normalized_filters():
    torch.manual_seed(0)
    filters = nn.Parameter(10 * torch.randn(16, 8, 3, 3))
    filters.grad = torch.randn(filters.shape) * torch.linspace(100, 400, 16).view(-1, 1, 1, 1)
    normalized = 4 * filters.detach() / filters.detach().norm()
    Muon([filters], torch.tensor(0.1), momentum=0.7, dtype=torch.float32).step()
    singular_values = torch.linalg.svdvals((normalized - filters.detach()).flatten(1)) / 0.1
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25


def test_muon_uses_nesterov_momentum():
    torch.manual_seed(0)
    filters = nn.Parameter(torch.randn(4, 8, 1, 1))
    muon = Muon([filters], torch.tensor(0.1), momentum=0.5, dtype=torch.float32)
    first_gradient, second_gradient = torch.randn(2, *filters.shape)
    for gradient in (first_gradient, second_gradient):
        normalized = 2 * filters.detach() / filters.detach().norm()
        filters.grad = gradient
        muon.step()
    nesterov_gradient = second_gradient + 0.5 * (second_gradient + 0.5 * first_gradient)
    expected_update = 0.1 * orthogonalize_matrix(nesterov_gradient.flatten(1))
    torch.testing.assert_close((normalized - filters.detach()).flatten(1), expected_update)
