import pytest
import torch

from bench.workers.worker import Worker


def count_denormals():
    """Return the number of nonzero results of a multiplication that underflows on every thread."""
    return (torch.full((1 << 20,), 1e-30) * 1e-10).count_nonzero().item()


def inspect_torch_settings(argument, device, progress_callback):
    return count_denormals(), torch.get_num_threads()


@pytest.mark.integration
def test_denormals_are_flushed_only_in_worker_threads():
    with Worker("cpu", 2) as worker:
        assert worker.call(inspect_torch_settings, None, 60) == (0, 2)
    assert count_denormals() > 0
