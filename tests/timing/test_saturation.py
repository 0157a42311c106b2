from dataclasses import replace

import pytest
import torch

import simulated_gpu
from bench import Recipe
from bench.config.modes import MODES
from bench.config.specs import BenchmarkSpec, ModelInstanceSpec, ModelSpec, Phase
from bench.tasks import CLASSIFICATION
from bench.timing import matrix
from simulated_gpu import H100

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "saturating_batch_size,memory_capacity,expected",
    [
        (100, 10**9, (512, "throughput")),
        (3000, 10**9, (32768, "throughput")),
        (3000, 6000, (2048, "memory")),
        (3000, 12_000, (4096, "memory")),
        (3000, 300, (128, "memory")),
        (10**9, 10**9, (32768, "input size")),
    ],
)
def test_batch_size_grows_until_first_limit(monkeypatch, saturating_batch_size, memory_capacity, expected):
    def measure_fake_probe(benchmark, device):
        return min(benchmark.batch_size, saturating_batch_size), benchmark.batch_size / memory_capacity

    monkeypatch.setattr(matrix, "_probe_batch_size", measure_fake_probe)
    model_instance = ModelInstanceSpec(ModelSpec("", ""), (3, 32, 32), 100)
    benchmark = BenchmarkSpec(model_instance, CLASSIFICATION, Recipe(), Phase.TRAIN, MODES["amp"], 128)
    assert matrix.search_saturating_batch_size(benchmark, CPU, lambda batch_size: None) == expected


@pytest.mark.integration
@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    "oom_condition,expected_status",
    [
        # The search probes only AMP, so this error first occurs during timing.
        pytest.param("len(x) > 256 and not torch.is_autocast_enabled('cpu')", "ok", id="fp32-only"),
        pytest.param("len(x) > 256", "ok", id="all-modes"),
        # The reference workloads also exceed the GPU's memory, which must not fail the run.
        pytest.param("len(x) > 128", "unsupported: memory allows no batch above 128", id="no-larger-batch"),
    ],
)
def test_out_of_memory_reduces_batch_size(run_timing, model_file, oom_condition, expected_status):
    model = model_file("oom", f"if self.training and {oom_condition}: torch.empty(2**26, device=x.device)")
    with simulated_gpu.simulate_machine(replace(H100, memory=2**26)):
        result = run_timing(model, device="cuda", modes="fp32,amp", reference_workloads=True)
    rows = result.throughput.dropna(subset="batch_limit").set_index("phase")[["batch_size", "batch_limit", "status"]]
    assert rows.loc["train"].to_numpy().tolist() == [[256, "memory", expected_status]] * 2
    assert rows.batch_size["inference"].tolist() == [512, 512]
    assert not result.failures


def disable_search_limits(patch):
    patch.setattr("bench.timing.matrix._MAX_BATCH_SIZE", 10**6)
    patch.setattr("bench.timing.matrix._MIN_THROUGHPUT_RATIO", 0)


@pytest.mark.integration
@pytest.mark.simulated_gpu
def test_kernel_error_ends_search_without_failure(run_timing, model_file):
    with simulated_gpu.simulate_machine(H100, disable_search_limits):
        result = run_timing(model_file("capped", "assert len(x) < 5000"), device="cuda", reference_workloads=True)
    assert result.throughput.batch_size.tolist() == [128, 128, 2048, 2048]
    assert result.throughput.batch_limit.tolist()[2:] == ["error", "error"]
    assert not result.failures
