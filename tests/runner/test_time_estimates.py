import pytest

from bench import Recipe
from bench.runner.trials import compute_completed_flops_fraction


@pytest.mark.parametrize("recipe", [Recipe(epochs=0), Recipe(epochs=1, first_resolution=0.5), Recipe(epochs=7)])
def test_flops_fraction_equals_step_fraction_at_constant_resolution(recipe):
    step_fractions = [0, 0.3, 1]
    flops_fractions = [compute_completed_flops_fraction(recipe, fraction) for fraction in step_fractions]
    assert flops_fractions == pytest.approx(step_fractions)


def test_half_resolution_epoch_has_quarter_cost():
    assert compute_completed_flops_fraction(Recipe(epochs=2, first_resolution=0.5), 0.5) == pytest.approx(0.25 / 1.25)
