import pytest
import torch
from torch import nn

from bench.timing import timer
from bench.timing.workloads import measure_peak_memory
from steps import make_test_workload

CPU = torch.device("cpu")


class FakeDevice:
    """An asynchronous device with a simulated clock. Only `synchronize` waits for the queued kernels."""

    now = 0.0
    queued_seconds = 0.0

    def submit_kernel(self):
        self.now += 0.0001
        self.queued_seconds += 0.001

    def synchronize(self):
        self.now += self.queued_seconds + 0.002
        self.queued_seconds = 0.0


@pytest.fixture
def device(monkeypatch):
    fake_device = FakeDevice()
    monkeypatch.setattr(timer.time, "perf_counter", lambda: fake_device.now)
    return fake_device


@pytest.fixture
def asynchronous_block(device):
    device_timer = timer.Timer(device.submit_kernel, device.synchronize)
    device_timer.warm_up()
    return device_timer.time_block(timer.BlockWarmup.RUN_CALLS)


def test_throughput_amortizes_synchronization(asynchronous_block):
    assert asynchronous_block.seconds_per_call == pytest.approx(0.0011, rel=0.06)


def test_latency_includes_synchronization(asynchronous_block):
    assert asynchronous_block.latencies[0] == pytest.approx(0.0031)


def test_warmup_excludes_slow_first_calls(device):
    first_call_seconds = iter([0.08, 0.05, 0.03])

    def run_call():
        device.now += next(first_call_seconds, 0.01)

    call_timer = timer.Timer(run_call)
    call_timer.warm_up()
    assert call_timer.time_block(timer.BlockWarmup.NONE).seconds_per_call == pytest.approx(0.01)


@pytest.mark.parametrize(
    "phase,batch_size,expected_bytes",
    [
        pytest.param("inference", 1, 4e6, id="weights"),
        pytest.param("inference", 1000, 12e6, id="activations"),
        pytest.param("train", 2, 16e6, id="gradients-and-optimizer-state"),
    ],
)
def test_peak_memory_matches_tensor_sizes(phase, batch_size, expected_bytes):
    model = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 2))
    workload = make_test_workload(model, (1000,), 2, phase, batch_size=batch_size)
    workload.call()
    assert measure_peak_memory(workload, CPU) == pytest.approx(expected_bytes, rel=0.02)


def test_peak_memory_includes_non_persistent_buffer():
    model = nn.Linear(10, 2)
    model.register_buffer("mask", torch.zeros(10**6), persistent=False)
    assert measure_peak_memory(make_test_workload(model, (10,), 2, "inference"), CPU) == pytest.approx(4e6, rel=0.01)
