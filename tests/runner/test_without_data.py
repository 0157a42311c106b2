"""Measuring size and speed from --input-shape or --example-inputs, without a dataset."""

import time

import pytest
import torch
from torch import nn

import bench
import example_models
from shared_runs import create_plan

pytestmark = pytest.mark.usefixtures("few_replicates")
TIMING_OPTIONS = {"dataset": None, "measure": None, "modes": "fp32", "time_budget": 0.01, "batch_sizes": 5}
SIZE_OPTIONS = {"dataset": None, "measure": "size"}
TAGGER = f"{__file__}:Tagger"


class Tagger(nn.Module):
    def __init__(self, vocabulary_size=50):
        super().__init__()
        self.embed = nn.Embedding(vocabulary_size, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, ids, mask, scale=1.0):
        assert ids.dtype == torch.int64
        assert mask.shape == ids.shape
        assert scale == 2
        return {"logits": self.head(self.embed(ids)) * mask[..., None]}


class SlowTagger(Tagger):
    def forward(self, ids, mask, scale=1.0):
        time.sleep(0.03)
        return super().forward(ids, mask, scale)


def make_example_inputs():
    return {"ids": torch.randint(50, (3, 7)), "mask": torch.ones(3, 7), "scale": 2}


def test_input_shape_uses_default_output_count_of_each_model(run, no_html_report):
    sizes = run(["mlp", "timm:resnet18", example_models.SmallResNet], input_shape="3,32,32", **SIZE_OPTIONS).sizes
    assert sizes.params.tolist() == [3_722_852, 11_689_512, 78_042]
    assert sizes.trained_params[0] == 3_722_852


def test_outputs_option_sets_output_count(run, no_html_report):
    assert run("linear", input_shape="4,4", outputs=2, **SIZE_OPTIONS).sizes.params[0] == 34


@pytest.mark.parametrize(
    "example_inputs",
    [make_example_inputs(), tuple(make_example_inputs().values()), f"{__file__}:make_example_inputs"],
    ids=type,
)
def test_example_inputs_are_measured(run, no_html_report, example_inputs):
    result = run(TAGGER, example_inputs=example_inputs, **TIMING_OPTIONS)
    assert not result.failures
    assert result.throughput.status.tolist() == ["ok", "ok"]
    assert result.sizes.flops[0] == 2 * 7 * 16 * 3
    assert list(result.results.datasets) == ["example inputs of 7 and 7"]


def test_report_describes_example_inputs(run):
    result = run(TAGGER, example_inputs=make_example_inputs(), **TIMING_OPTIONS)
    assert "example inputs of 7 and 7" in result.report.read_text()


@pytest.mark.integration
def test_gate_times_models_on_example_inputs(gate):
    options = {"example_inputs": make_example_inputs(), "limit": 100, "budget": 0, "device": "cpu"}
    time_ratio = gate.model(TAGGER, against=f"{__file__}:SlowTagger", **options)
    assert 0 < time_ratio.value < 0.5  # A step of Tagger takes about 1 ms, and SlowTagger adds 30 ms.


@pytest.mark.parametrize(
    "options,message",
    [
        ({"input_shape": "1,8,8", "measure": "accuracy"}, "--measure accuracy requires --dataset"),
        ({"input_shape": "1,8,8", "dataset": "digits"}, "--input-shape applies only to tables"),
        ({"input_shape": "3,100000,100000"}, "exceeds the limit"),
        ({"example_inputs": ["text"]}, "contains no batched tensor"),
        ({"outputs": 3}, "A dataset determines the number of outputs"),
    ],
)
def test_invalid_input_options_are_rejected(options, message):
    with pytest.raises(bench.BadInputError, match=message):
        create_plan(**TIMING_OPTIONS | options)
