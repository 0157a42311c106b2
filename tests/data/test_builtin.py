"""Tests of downloading, locating and validating built-in datasets."""

import functools
import gzip
import hashlib
import http.server
import pickle
import shutil
import tarfile
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import bench
from bench import BadInputError, DatasetEntry, Download
from bench.data import builtin
from bench.data.dataset import Dataset
from bench.errors import DataUnavailableError
from bench.registry.entries import Source
from bench.registry.lookup import get_dataset_registry
from datafiles import CLASSES, get_split_contents, load_test_dataset, require_local_dataset, write_parquet


@dataclass
class MockHub:
    entry: DatasetEntry
    missing_source: Source  # A source whose URLs return 404.
    directory: Path  # The directory of the served Parquet files.
    injected_statuses: list[int]  # The HTTP statuses of the next GET responses, which have an invalid body.


@pytest.fixture
def hub(tmp_path, make_labeled_images, isolated_cache, monkeypatch):
    """Yield a mock Hugging Face Hub that serves one dataset on the loopback interface."""
    server_root = tmp_path / "served"
    directory = server_root / "datasets" / "a" / "b" / "resolve" / "rev" / "c"
    checksums = {}
    for split, images in {"train": make_labeled_images(), "test": make_labeled_images(per_class=5, seed=1)}.items():
        path = directory / f"{split}-00000-of-00001.parquet"
        write_parquet(path, images)
        checksums[split] = hashlib.sha256(path.read_bytes()).hexdigest()
    injected_statuses = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not injected_statuses:
                return super().do_GET()
            self.send_response(injected_statuses.pop(0))
            self.end_headers()
            return self.wfile.write(b"invalid content")

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=server_root))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(builtin, "MAX_RETRIES", 1)
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))  # Skip the retry backoff.
    source, missing_source = (bench.hub_source("a/b", revision, "c", checksums, "label") for revision in ("rev", "old"))
    entry = DatasetEntry("pets", "", "", (3, 12, 12), 3, (source,), {"train": 20, "test": 5}, ("pets",))
    yield MockHub(entry, missing_source, directory, injected_statuses)
    server.shutdown()
    server.server_close()


def load_builtin_dataset(entry, data_dir=None):
    return Dataset(builtin.ensure_builtin_cached(entry, data_dir, None, print))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("http_status", [503, 200])
def test_failed_download_is_retried(hub, http_status):
    hub.injected_statuses.append(http_status)
    assert load_builtin_dataset(hub.entry).info.counts["test"] == 15
    assert not hub.injected_statuses


def test_download_is_cached(hub):
    load_builtin_dataset(hub.entry)
    hub.injected_statuses += [503] * 9
    assert load_builtin_dataset(hub.entry).info.counts["test"] == 15
    assert len(hub.injected_statuses) == 9


def test_download_falls_back_to_second_source(hub):
    entry = replace(hub.entry, sources=(hub.missing_source, *hub.entry.sources))
    assert load_builtin_dataset(entry).info.counts["test"] == 15


def test_checksum_mismatch_leaves_no_file(hub, isolated_cache):
    hub.injected_statuses += [200] * 9
    with pytest.raises(DataUnavailableError, match="SHA256"):
        load_builtin_dataset(hub.entry)
    assert not list(isolated_cache.rglob("*.parquet"))


def test_corrupt_download_is_downloaded_again(hub, isolated_cache):
    expected = get_split_contents(load_builtin_dataset(hub.entry))
    truncate_file(next(isolated_cache.rglob("test*.parquet")))
    assert get_split_contents(load_builtin_dataset(hub.entry)) == expected


@pytest.mark.integration
@pytest.mark.usefixtures("few_replicates", "no_html_report")
def test_run_without_data_measures_only_size_and_speed(hub, cli, tmp_path, monkeypatch):
    hub.injected_statuses += [503] * 9
    monkeypatch.setitem(get_dataset_registry(), "pets", hub.entry)
    exit_status, output = cli(
        "run", "--models=linear", "--dataset=pets", "--modes=fp32", "--time-budget=0.1", "--out", tmp_path / "run"
    )
    assert exit_status == 1
    assert "--data-dir" in output
    assert "--dataset digits" in output
    result = bench.load(tmp_path / "run")
    assert not result.throughput.empty
    assert (result.throughput.samples_per_s > 0).all()
    assert result.sizes.params[0] == 1299
    assert result.summary.status[0].startswith("not measured")
    assert result.summary.test_score.isna().all()


@pytest.fixture
def local_copy(hub, tmp_path):
    return shutil.copytree(hub.directory, tmp_path / "data" / "pets")


def test_data_dir_accepts_dataset_directory_or_parent(hub, local_copy):
    hub.injected_statuses += [503] * 9  # A download must not substitute for the local copy.
    expected_counts = load_builtin_dataset(hub.entry, local_copy).info.counts
    assert load_builtin_dataset(hub.entry, local_copy.parent).info.counts == expected_counts


@pytest.mark.parametrize(
    "changes", [{"per_class": {"train": 21, "test": 5}}, {"shape": (3, 32, 32)}], ids=["counts", "shape"]
)
def test_mismatched_local_copy_is_rejected(hub, local_copy, changes):
    with pytest.raises(BadInputError, match="are not pets"):
        load_builtin_dataset(replace(hub.entry, **changes), local_copy)


@pytest.mark.parametrize("corrupt,message", [(truncate_file, "is corrupt"), (Path.unlink, "is missing test")])
def test_corrupt_local_copy_is_rejected_despite_cache(hub, local_copy, corrupt, message):
    load_builtin_dataset(hub.entry, local_copy)
    corrupt(next(local_copy.glob("test*")))
    with pytest.raises(BadInputError, match=message):
        load_builtin_dataset(hub.entry, local_copy)


CIFAR_PIXELS = np.random.default_rng(0).integers(256, size=(12, 3072), dtype=np.uint8)


@pytest.fixture
def cifar_entry(tmp_path):
    """Write a CIFAR-format dataset to cifar.tar.gz and to extracted/batches in `tmp_path`, and return its entry."""
    batch = pickle.dumps({"data": CIFAR_PIXELS, "labels": [0, 1, 2] * 4})
    files = {"train": batch, "test": batch, "meta": pickle.dumps({"label_names": CLASSES})}
    batch_directory = tmp_path / "extracted" / "batches"
    batch_directory.mkdir(parents=True)
    for name, content in files.items():
        (batch_directory / name).write_bytes(content)
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(batch_directory, "batches")
    checksums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    sources = bench.cifar_sources(Download("http://127.0.0.1/cifar.tar.gz", ""), "batches", checksums, "label")
    # Remove the download URLs, so that only the local files can be read.
    return DatasetEntry("tiny", "", "", (3, 32, 32), 3, tuple(replace(source, downloads=()) for source in sources))


def test_cifar_archive_matches_extracted_files(cifar_entry, tmp_path):
    expected = get_split_contents(load_builtin_dataset(cifar_entry, tmp_path / "extracted"))
    assert get_split_contents(load_builtin_dataset(cifar_entry, tmp_path)) == expected


def test_cifar_pixels_are_converted_to_channels_last(cifar_entry, tmp_path):
    image = load_builtin_dataset(cifar_entry, tmp_path).inputs[1]
    assert np.array_equal(image.transpose(2, 0, 1).ravel(), CIFAR_PIXELS[1])


def test_cifar_file_with_wrong_checksum_is_not_unpickled(cifar_entry, tmp_path):
    load_builtin_dataset(cifar_entry, tmp_path / "extracted")
    marker_path = tmp_path / "unpickled"
    # Unpickling this file would call os.mkdir(marker_path).
    (tmp_path / "extracted" / "batches" / "train").write_bytes(b"cos\nmkdir\n(S'%s'\ntR." % str(marker_path).encode())
    with pytest.raises(BadInputError, match="does not have the MD5 checksum"):
        load_builtin_dataset(cifar_entry, tmp_path / "extracted")
    assert not marker_path.exists()


@pytest.mark.integration
def test_mnist_files_are_rejected_as_fashion_mnist(tmp_path):
    for split, image_count in (("train", 60_000), ("t10k", 10_000)):
        labels = np.random.default_rng(0).integers(10, size=image_count, dtype=np.uint8)
        for name, array in (("images-idx3", np.zeros((image_count, 28, 28), np.uint8)), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes(), 1))
    with pytest.raises(BadInputError, match="are not fashion-mnist"):
        load_test_dataset("fashion-mnist", data_dir=tmp_path)


@pytest.mark.slow
@pytest.mark.real_data
def test_fashion_mnist_reaches_expected_accuracy(run, real_data, no_html_report):
    require_local_dataset("fashion-mnist", real_data)
    scores = run("linear,mlp-256", dataset="fashion-mnist", data_dir=real_data).summary.set_index("model").test_score
    assert scores["linear"] > 0.84
    assert scores["mlp-256"] > 0.885
