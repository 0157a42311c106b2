"""Tests of the cache of decoded datasets: validation, eviction and the `cache` command."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest
from PIL import Image

import bench
from bench.data import cache
from bench.runner import execution
from datafiles import get_split_contents, load_test_dataset
from tables import write_table

pytestmark = pytest.mark.usefixtures("isolated_cache")


@pytest.fixture
def image_directory(tmp_path, make_labeled_images, write_image_directories):
    return write_image_directories(tmp_path / "images", make_labeled_images())


def list_cache_entries():
    return {path for path in (cache.get_cache_directory() / "data").iterdir() if path.is_dir()}


def modify_first_image(image_directory):
    Image.new("RGB", (12, 12), (1, 0, 0)).save(image_directory / "cat" / "0.png")


def flip_middle_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    mtime = path.stat().st_mtime + 1  # The timestamp resolution can exceed the duration of the test.
    path.write_bytes(content)
    os.utime(path, (mtime, mtime))


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "emptied": lambda path: path.write_bytes(b""),
    "removed": Path.unlink,
    "overwritten": flip_middle_byte,
}
parametrize_corruptions = pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)


def assert_entry_is_rebuilt(read_contents, corrupt):
    """Apply `corrupt` to each file of the cache entry, and assert that the result of `read_contents` is unchanged."""
    expected = read_contents()
    (entry,) = list_cache_entries()
    paths = list(entry.iterdir())
    assert len(paths) == 4
    for path in paths:
        corrupt(path)
        assert read_contents() == expected


@parametrize_corruptions
@pytest.mark.integration
def test_corrupt_image_entry_is_rebuilt(image_directory, corrupt):
    def read_contents():
        dataset = load_test_dataset(image_directory)
        return get_split_contents(dataset), dataset.info

    assert_entry_is_rebuilt(read_contents, corrupt)


@parametrize_corruptions
@pytest.mark.integration
def test_corrupt_table_entry_is_rebuilt(house_table, tmp_path, corrupt):
    path = write_table(tmp_path, house_table)

    def read_contents():
        dataset = load_test_dataset(path, target="price")
        return dataset.table.to_csv(), dataset.targets.tolist(), dataset.info

    assert_entry_is_rebuilt(read_contents, corrupt)


@pytest.fixture
def make_cache_read_only(isolated_cache, monkeypatch):
    """Return a function that makes writes to the cache fail. File permissions would have no effect on root."""

    def wrap_os_function(function):
        def call_unless_in_cache(path, *arguments, **options):
            if str(isolated_cache) in str(path):
                raise OSError(errno.EROFS, "Read-only file system")
            return function(path, *arguments, **options)

        return call_unless_in_cache

    def install_patches():
        for name in ("open", "mkdir", "utime", "rename"):
            monkeypatch.setattr(os, name, wrap_os_function(getattr(os, name)))

    return install_patches


def test_read_only_cache_serves_existing_entry(image_directory, make_cache_read_only):
    expected = get_split_contents(load_test_dataset(image_directory))
    make_cache_read_only()
    assert get_split_contents(load_test_dataset(image_directory)) == expected


def test_read_only_cache_supports_run(image_directory, make_cache_read_only, run, no_html_report):
    load_test_dataset(image_directory)
    make_cache_read_only()
    assert not run(dataset=image_directory, epochs=1).failures


def test_read_only_cache_rejects_new_entry(image_directory, make_cache_read_only):
    load_test_dataset(image_directory)
    make_cache_read_only()
    with pytest.raises(bench.BadInputError, match="set BENCH_CACHE_DIR"):
        load_test_dataset(image_directory, image_size=8)


def test_copied_cache_is_reused(image_directory, isolated_cache, tmp_path, monkeypatch, capsys):
    load_test_dataset(image_directory)
    shutil.copytree(isolated_cache, tmp_path / "copy", copy_function=shutil.copyfile)
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "copy"))
    load_test_dataset(image_directory)
    assert capsys.readouterr().out.count("Decoding") == 1


def test_modified_dataset_evicts_all_its_entries(image_directory):
    unrelated_entry = load_test_dataset("digits").directory
    old_entries = {load_test_dataset(image_directory, image_size=size).directory for size in (None, 8)}
    assert list_cache_entries() == {unrelated_entry, *old_entries}
    modify_first_image(image_directory)
    new_entry = load_test_dataset(image_directory).directory
    assert list_cache_entries() == {unrelated_entry, new_entry}


def assert_next_build_evicts_all_entries():
    assert list_cache_entries()
    new_entry = load_test_dataset("digits", image_size=9).directory
    assert list_cache_entries() == {new_entry}


def test_entry_with_deleted_source_is_evicted(image_directory):
    load_test_dataset(image_directory)
    shutil.rmtree(image_directory)
    assert_next_build_evicts_all_entries()


def test_expired_entry_is_evicted():
    expired_mtime = time.time() - 365 * 86_400
    os.utime(load_test_dataset("digits").directory, (expired_mtime, expired_mtime))
    assert_next_build_evicts_all_entries()


def test_partial_entry_is_evicted(isolated_cache):
    (isolated_cache / "data" / f"{'a' * 16}-{'b' * 16}.partial").mkdir(parents=True)
    assert_next_build_evicts_all_entries()


def test_entry_is_leased_during_run(image_directory, run, monkeypatch, no_html_report):
    train_trials = execution.train_trials
    in_use_counts = []

    def clear_cache_and_train(*arguments):
        modify_first_image(image_directory)
        load_test_dataset(image_directory)
        in_use_counts.append(bench.cache(clear=True).in_use)
        return train_trials(*arguments)

    monkeypatch.setattr(execution, "train_trials", clear_cache_and_train)
    assert not run(dataset=image_directory, epochs=1).failures
    assert in_use_counts == [1]
    cache_status = bench.cache(clear=True)
    assert (cache_status.size_bytes, cache_status.in_use) == (0, 0)


@pytest.fixture
def user_files(isolated_cache):
    """Populate the cache with a 1.9 MB entry, a 1 MB download and user files, and return the user files."""
    load_test_dataset("digits", image_size=32)
    download_path = isolated_cache / "downloads" / "cifar100" / "test-00000-of-00001.parquet"
    user_paths = {isolated_cache / "notes.txt", download_path.with_name("user.parquet")}
    user_paths |= {isolated_cache / "data" / name / "a.csv" for name in ("thesis", "2026010512000000")}
    for path in (download_path, *user_paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(1_000_000))
    return user_paths


def test_cache_command_reports_empty_cache(cli, isolated_cache):
    assert cli("cache") == (0, f"{isolated_cache}: 0.0 MB\n")


def test_cache_size_excludes_user_files(cli, isolated_cache, user_files):
    assert cli("cache")[1].endswith(f"{isolated_cache}: 2.9 MB\n")


def test_cache_clear_preserves_user_files(cli, isolated_cache, user_files, capfd):
    capfd.readouterr()  # Discard the output of the fixture.
    assert cli("cache", "--clear") == (0, f"{isolated_cache}: 0.0 MB\n")
    assert {path for path in isolated_cache.rglob("*") if path.is_file()} == user_files


def test_cache_size_tolerates_concurrent_removal(monkeypatch):
    entry = load_test_dataset("digits").directory
    is_dir = Path.is_dir

    def remove_entry_after_check(path):
        is_directory = is_dir(path)
        if path == entry:
            shutil.rmtree(entry, ignore_errors=True)
        return is_directory

    monkeypatch.setattr(Path, "is_dir", remove_entry_after_check)
    assert bench.cache().size_bytes == 0
