"""Caching of the validation batches on a GPU."""

from dataclasses import replace

import pytest
import torch

from bench.training.predictor import Predictor
from bench.training.trial import run_trial
from trials import make_trial_requests

pytestmark = pytest.mark.integration
EPOCH_COUNT = 3


@pytest.fixture(scope="module")
def search_request(tmp_path_factory):
    """Return the request of a search trial, which ends after calibration and so uses only the validation split."""
    run_directory = tmp_path_factory.mktemp("validation")
    (request,) = make_trial_requests(run_directory, models="linear", dataset="digits", epochs=EPOCH_COUNT)
    return replace(request, trial=replace(request.trial, is_search=True))


def test_cached_batches_are_transferred_once_and_match_streamed_batches(search_request, cuda, monkeypatch):
    iter_batches = Predictor.iter_batches
    transfers = []

    def record_transfer(*arguments):
        transfers.append(arguments)
        return iter_batches(*arguments)

    def compute_validation_losses():
        transfers.clear()
        return [epoch.val_loss for epoch in run_trial(search_request, cuda, lambda message: None).curve]

    monkeypatch.setattr(Predictor, "iter_batches", record_transfer)
    cached_losses = compute_validation_losses()
    assert len(transfers) == 1 + 1  # Calibration adds one transfer.

    monkeypatch.setattr("bench.training.step._MAX_MEMORY_FRACTION", 0)
    streamed_losses = compute_validation_losses()
    assert len(transfers) == EPOCH_COUNT + 1
    torch.testing.assert_close(cached_losses, streamed_losses)
