"""The simulated GPUs enforce the restrictions of real ones. Tests with the `cuda` fixture also run on a real GPU."""

import gc

import pytest
import torch
from torch.nn import functional

from simulated_gpu import H100, simulate_gpu


def capture_graph(function):
    """Call `function` once as a warmup, then capture it. Return the graph and the result of the captured call."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


@pytest.fixture
def h100():
    with simulate_gpu(H100) as gpu:
        yield gpu.device


def test_cpu_tensor_operand_raises(cuda):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device=cuda) + torch.ones(3)


def test_numpy_conversion_raises(cuda):
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(3, device=cuda).numpy()


def test_cpu_scalar_operand_is_accepted(cuda):
    doubled = torch.ones(3, device=cuda) * torch.tensor(2.0)
    assert (doubled.device, doubled.cpu().device.type, doubled.tolist()) == (cuda, "cpu", [2, 2, 2])


def test_capture_has_no_side_effects(cuda):
    counter = torch.zeros(1, device=cuda)
    capture_graph(lambda: counter.add_(1))
    assert counter.item() == 1  # Only the warmup call incremented it.


def test_replay_reads_device_inputs_by_address_and_cpu_scalars_by_value(cuda):
    counter = torch.zeros(1, device=cuda)
    cpu_increment = torch.tensor(1.0)
    graph, result = capture_graph(lambda: counter.add_(cpu_increment) * 2)
    counter.fill_(10)
    cpu_increment.fill_(5)
    graph.replay()
    assert (counter.item(), result.item()) == (11, 22)


def test_random_kernel_advances_only_device_rng(cuda):
    ones = torch.ones(100, device=cuda)
    cpu_rng_state = torch.get_rng_state()
    assert functional.dropout(ones).tolist() != functional.dropout(ones).tolist()
    assert torch.equal(torch.get_rng_state(), cpu_rng_state)


def test_replay_generates_same_random_numbers_as_eager_call(cuda):
    ones = torch.ones(100, device=cuda)
    graph, result = capture_graph(lambda: functional.dropout(ones))
    torch.manual_seed(1)
    eager_results = [functional.dropout(ones).tolist() for _ in range(2)]
    torch.manual_seed(1)
    for expected in eager_results:
        graph.replay()
        assert result.tolist() == expected


@pytest.mark.simulated_gpu
def test_replay_with_freed_input_raises(h100):
    graph, _ = capture_graph(torch.ones(3, device=h100).exp)
    gc.collect()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    "synchronizing_fn",
    [
        lambda values: values.sum().item(),
        lambda values: values.tolist(),
        lambda values: values.cpu(),
        lambda values: values[values > 0],
        lambda values: values[[0, 1]],
        lambda values: values.copy_(torch.ones(3)),
        lambda values: torch.tensor([1.0], device=values.device),
        lambda values: torch.cuda.synchronize(),
    ],
    ids=["item", "tolist", "cpu", "mask", "list index", "copy", "constant", "synchronize"],
)
def test_host_sync_during_capture_corrupts_cuda_state(h100, synchronizing_fn):
    values = torch.ones(3, device=h100)
    original_stream = torch.cuda.current_stream()
    with pytest.raises(RuntimeError, match="previous error during capture"):
        capture_graph(lambda: synchronizing_fn(values))
    assert torch.cuda.current_stream() is not original_stream
    with pytest.raises(RuntimeError, match="Offset increment"):
        torch.rand(1, device=h100)


@pytest.mark.simulated_gpu
def test_deleting_graph_frees_shared_cublas_workspace(h100):
    matrix = torch.ones(2, 2, device=h100)
    stream = torch.cuda.Stream()
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    for index in range(2):
        with torch.cuda.graph(graphs[index], stream=stream):
            matrix @ matrix
    del graphs[0]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graphs[0].replay()
