"""Tests of image decoding in worker processes."""

import signal

import numpy as np
import psutil
import pytest
from PIL import Image

from bench import BadInputError, BenchError
from bench.data.images.decoding import decode_images
from datafiles import encode_image
from processes import list_descendants, requires_posix_signals, stop_process, wait_until
from steps import make_random_images

pytestmark = pytest.mark.integration

PIXELS = make_random_images(1250)  # Decoding uses worker processes for 1,000 or more images.


@pytest.fixture(scope="module")
def encoded_images():
    return [encode_image(Image.fromarray(image)) for image in PIXELS]


def decode_chunks(encoded_images):
    return decode_images(encoded_images, len(encoded_images), (8, 8), "images")


def filter_decode_workers(processes):
    return [
        process
        for process in processes
        if process.status() != psutil.STATUS_ZOMBIE and "run_decode_worker" in " ".join(process.cmdline())
    ]


def list_decode_workers():
    return filter_decode_workers(psutil.Process().children())


def test_workers_preserve_image_order(encoded_images):
    assert np.array_equal(np.concatenate(list(decode_chunks(encoded_images))), PIXELS)
    assert not list_decode_workers()


def test_unreadable_image_error_states_row(encoded_images):
    with pytest.raises(BadInputError, match=r"row 1101 \(not an image\)"):
        list(decode_chunks([*encoded_images[:1100], b"invalid", *encoded_images[1101:]]))
    assert not list_decode_workers()


def test_worker_crash_raises_error(encoded_images):
    chunks = decode_chunks(encoded_images * 10)
    next(chunks)
    list_decode_workers()[0].kill()
    with pytest.raises(BenchError, match="decoding worker exited"):
        list(chunks)
    assert not list_decode_workers()


@pytest.fixture(scope="module")
def large_image_directory(tmp_path_factory):
    """Return a dataset that takes long enough to decode that a test can interrupt it."""
    root = tmp_path_factory.mktemp("images")
    Image.fromarray(make_random_images(1, 600, 600)[0]).save(root / ".large.png")
    for index in range(6000):
        class_directory = root / str(index % 2)
        class_directory.mkdir(exist_ok=True)
        (class_directory / f"{index}.png").symlink_to(root / ".large.png")
    return root


@pytest.fixture
def decoding_process(start_cli_process, large_image_directory, tmp_path, isolated_cache):
    """Return a CLI process whose workers are decoding images."""
    options = ["--models=linear", "--measure=accuracy", "--out", tmp_path / "run"]
    process = start_cli_process("run", "--dataset", large_image_directory, *options)
    wait_until(lambda: any(path.stat().st_size > 10**6 for path in isolated_cache.rglob("inputs.npy")), process)
    assert filter_decode_workers(list_descendants(process))
    return process


@requires_posix_signals
def test_sigint_during_decoding_cleans_up(decoding_process, tmp_path, isolated_cache):
    assert stop_process(decoding_process, signal.SIGINT).endswith("Stopped.\n")
    assert decoding_process.returncode == 1
    assert not (tmp_path / "run").exists()
    assert not list(isolated_cache.rglob("*.npy"))


@requires_posix_signals
def test_sigkill_during_decoding_leaves_no_workers(decoding_process):
    stop_process(decoding_process, signal.SIGKILL)  # This asserts that no descendant process remains.
    assert decoding_process.returncode == -signal.SIGKILL
