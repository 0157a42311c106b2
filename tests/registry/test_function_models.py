"""Models that are passed as Python functions."""

import pytest
from torch import nn

import bench
from bench.registry import lookup

BIAS_SWEEP = {"bias": [True, False]}


def make_builder(hidden_width):
    """Return a builder whose source code is the same for every `hidden_width`."""

    def build_mlp(input_shape, outputs, bias=True):
        hidden_layer = nn.LazyLinear(hidden_width, bias)
        return nn.Sequential(nn.Flatten(), hidden_layer, nn.ReLU(), nn.Linear(hidden_width, outputs))

    return build_mlp


@pytest.fixture(scope="module")
def function_run(shared_run):
    return shared_run(make_builder(24), set=BIAS_SWEEP)


def test_function_model_trains_with_swept_argument(function_run):
    assert function_run.summary.params.tolist() == [1810, 1786]
    assert (function_run.summary.test_score > 0.8).all()


def test_function_model_is_not_registered(function_run):
    assert function_run.summary.model[0] == "build_mlp"
    assert "build_mlp" not in lookup.get_model_registry()


def test_changed_closure_prevents_resume(function_run, run):
    with pytest.raises(bench.BadInputError, match="code of build_mlp has changed"):
        run(make_builder(25), set=BIAS_SWEEP, out=function_run.folder)
