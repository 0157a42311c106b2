import time

import pandas as pd
import pytest
import torch
from torch import nn

import bench

pytestmark = pytest.mark.integration
SLOW_BACKWARD_LAYER = "3"
SLOW_FORWARD_LAYER = "4"


class SlowBackward(nn.Module):
    def forward(self, inputs):
        outputs = inputs * 2
        if outputs.requires_grad:
            outputs.grad_fn.register_hook(lambda *_: time.sleep(0.03))
        return outputs


class SlowForward(nn.Module):
    def forward(self, inputs):
        time.sleep(0.015)
        return inputs


def build_with_slow_layers(input_shape, outputs):
    layers = (nn.Flatten(), nn.Linear(64, 32), nn.ReLU(inplace=True), SlowBackward(), SlowForward())
    return nn.Sequential(*layers, nn.Linear(32, outputs))


class IrregularModel(nn.Module):
    """Has a layer that is called twice, one that returns a tuple, an unused one, and a matmul outside any layer."""

    def __init__(self, outputs):
        super().__init__()
        self.shared = nn.Linear(8, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.unused = nn.Linear(3, 3)
        self.head = nn.Parameter(torch.randn(64, outputs))

    def forward(self, images):
        rows = self.shared(self.shared(images[:, 0]))
        return self.attention(rows, rows, rows)[0].flatten(1) @ self.head


@pytest.fixture(scope="module")
def profiled_run(run_timing):
    return run_timing(build_with_slow_layers, measure="layers", phases="train", html_report=True)


@pytest.fixture(scope="module")
def layers(profiled_run):
    return pd.read_csv(profiled_run.folder / "layers.csv", dtype={"name": str}).set_index("name")


@pytest.fixture(scope="module")
def stage_ms(profiled_run):
    return bench.load(profiled_run.folder).stages.set_index("stage").ms


def test_forward_time_is_attributed_to_layer(layers):
    assert layers.forward_ms.idxmax() == SLOW_FORWARD_LAYER
    assert layers.forward_ms.max() >= 15


def test_backward_time_is_attributed_to_layer(layers):
    assert layers.backward_ms.idxmax() == SLOW_BACKWARD_LAYER
    assert layers.backward_ms.max() >= 30


def test_linear_layer_flops_params_and_shape(layers):
    assert (layers.flops["1"], layers.params["1"], layers.output_shape["1"]) == (2 * 64 * 32, 65 * 32, "128x32")


def test_activation_memory_excludes_in_place_layer(layers):
    assert layers.activation_bytes[["1", "2"]].tolist() == [128 * 32 * 4, 0]


def test_report_lists_layer_types(profiled_run):
    assert "SlowBackward" in profiled_run.report.read_text(encoding="utf-8")


def test_forward_stage_equals_sum_of_layers(stage_ms, layers):
    assert stage_ms["forward"] == pytest.approx(layers.forward_ms.sum(), abs=3)


def test_every_stage_is_timed(stage_ms):
    assert 0 < stage_ms["data"] < stage_ms["forward"] < stage_ms["backward"]
    assert stage_ms["optimiser"] > 0


def test_layer_counts_sum_to_model_stats(run_timing):
    result = run_timing([IrregularModel, "cnn"], measure="size,layers", phases="inference")
    totals = result.layer_costs.groupby("model", sort=False)[["params", "flops"]].sum()
    assert totals.to_numpy().tolist() == result.sizes[["params", "flops"]].to_numpy().tolist()


def test_gpu_time_is_attributed_to_layers(cuda, run_timing):
    result = run_timing(build_with_slow_layers, measure="layers", phases="train", device="cuda")
    layers = result.layer_costs.set_index("name")
    assert (layers.forward_ms.idxmax(), layers.backward_ms.idxmax()) == (SLOW_FORWARD_LAYER, SLOW_BACKWARD_LAYER)
