"""Tests of loading images from class directories and Parquet shards."""

import numpy as np
import pytest
from PIL import Image

from bench import BadInputError
from bench.data.images.pixels import open_image
from datafiles import CLASSES, encode_image, get_split_contents, load_test_dataset, write_parquet


@pytest.fixture
def image_directory(tmp_path, make_labeled_images, write_image_directories):
    return write_image_directories(tmp_path / "images", make_labeled_images())


@pytest.fixture
def split_directory(tmp_path, make_labeled_images, write_image_directories):
    """Return a dataset directory that contains only train/."""
    return write_image_directories(tmp_path / "splits" / "train", make_labeled_images()).parent


@pytest.fixture
def shard_directory(tmp_path, make_labeled_images):
    """Return a dataset directory with two training shards, in a different sample order, and one test shard."""
    directory = tmp_path / "shards"
    for index in range(2):
        write_parquet(directory / "data" / f"train-0000{index}-of-00002.parquet", make_labeled_images()[::-1][index::2])
    write_parquet(directory / "data" / "test-00000-of-00001.parquet", make_labeled_images(per_class=5, seed=1))
    return directory


def test_shards_match_class_directories(split_directory, shard_directory, make_labeled_images, write_image_directories):
    write_image_directories(split_directory / "Test", make_labeled_images(per_class=5, seed=1))
    expected = load_test_dataset(split_directory)
    actual = load_test_dataset(shard_directory)
    assert expected.info.counts == {"train": 54, "val": 6, "test": 15}
    assert get_split_contents(actual) == get_split_contents(expected)
    assert actual.info.fingerprint == expected.info.fingerprint


def test_missing_shard_is_rejected(shard_directory):
    load_test_dataset(shard_directory)  # A cached entry must not hide the missing shard.
    (shard_directory / "data" / "train-00001-of-00002.parquet").unlink()
    with pytest.raises(BadInputError, match="one of 2 shards"):
        load_test_dataset(shard_directory)


def test_hidden_and_system_files_are_skipped(split_directory):
    for name in ("train/cat/._0.png", "train/cat/Thumbs.db", "__MACOSX/a/b.png", "train/.ipynb_checkpoints/a.png"):
        (split_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (split_directory / name).write_bytes(b"invalid")
    dataset = load_test_dataset(split_directory)
    assert dataset.info.classes == CLASSES
    assert len(dataset.targets) == 60


@pytest.fixture
def single_class_test_dataset(split_directory, make_labeled_images, write_image_directories):
    """Return a dataset whose test split duplicates three training images of the last class."""
    write_image_directories(split_directory / "test", make_labeled_images()[-3:])
    return load_test_dataset(split_directory)


def test_absent_test_class_preserves_label_indices(single_class_test_dataset):
    dataset = single_class_test_dataset
    assert dataset.targets[dataset.get_split().test].tolist() == [2, 2, 2]


def test_duplicate_test_images_are_counted(single_class_test_dataset):
    assert single_class_test_dataset.info.test_copies == 3


def test_report_counts_duplicate_test_images(split_directory, make_labeled_images, write_image_directories, run):
    test_images = [*make_labeled_images(per_class=5, seed=1), *make_labeled_images()[:2]]
    write_image_directories(split_directory / "test", test_images)
    html = run(dataset=split_directory, epochs=1).report.read_text(encoding="utf-8")
    assert "2 test samples are identical" in html


@pytest.mark.parametrize(
    "image,image_format,expected_pixel",
    [
        pytest.param(Image.fromarray(np.full((4, 4), 32_896, np.uint16)), "PNG", [128] * 3, id="16-bit"),
        pytest.param(Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "PNG", [255] * 3, id="transparent"),
        pytest.param(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", [255, 0, 0], id="cmyk"),
    ],
)
def test_open_image_converts_to_rgb(image, image_format, expected_pixel):
    assert np.asarray(open_image(encode_image(image, image_format)))[0, 0].tolist() == expected_pixel


def test_open_image_applies_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate by 90 degrees.
    assert np.asarray(open_image(encode_image(Image.new("RGB", (8, 4)), "JPEG", exif=exif))).shape == (8, 4, 3)


def test_unchanged_images_reuse_cache_entry(image_directory):
    assert load_test_dataset(image_directory).directory == load_test_dataset(image_directory).directory


def test_modified_image_changes_fingerprint(image_directory):
    original_fingerprint = load_test_dataset(image_directory).info.fingerprint
    Image.new("L", (300, 200), 7).save(image_directory / "cat" / "0.png")
    assert load_test_dataset(image_directory).info.fingerprint != original_fingerprint


@pytest.mark.parametrize("image_size,expected_size", [(None, 12), (20, 20)])
def test_mixed_sizes_are_resized(image_directory, image_size, expected_size):
    Image.new("L", (300, 200), 7).save(image_directory / "cat" / "0.png")
    dataset = load_test_dataset(image_directory, image_size=image_size)
    assert dataset.info.input_shape == [3, expected_size, expected_size]
    assert dataset.inputs.shape == (60, expected_size, expected_size, 3)


def test_error_lists_all_unreadable_images(image_directory):
    truncated_path = image_directory / "cat" / "1.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    (image_directory / "eel" / "empty.jpg").touch()
    with pytest.raises(BadInputError, match=r"(?s)2 images.*1\.png.*empty\.jpg"):
        load_test_dataset(image_directory)


@pytest.mark.parametrize(
    "image_count,message", [(20, "only one class"), (42, "'eel' has 2"), (0, "contains no images")]
)
def test_insufficient_images_are_rejected(tmp_path, make_labeled_images, write_image_directories, image_count, message):
    with pytest.raises(BadInputError, match=message):
        load_test_dataset(write_image_directories(tmp_path, make_labeled_images()[:image_count])).get_split()


@pytest.mark.parametrize(
    "relative_path,message",
    [
        ("unlabeled.png", "has no label"),
        ("train/unlabeled.png", "has no label"),
        ("extra/cat/0.png", "is not val/ or test/"),
        ("test/owl/0.png", "owl has no class directory"),
    ],
)
def test_image_outside_layout_is_rejected(split_directory, relative_path, message):
    (split_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (12, 12)).save(split_directory / relative_path)
    with pytest.raises(BadInputError, match=message):
        load_test_dataset(split_directory)


def test_image_count_above_limit_is_rejected(image_directory, monkeypatch):
    monkeypatch.setattr("bench.data.images.decoding.MAX_IMAGES", 50)
    with pytest.raises(BadInputError, match="exceed the limit"):
        load_test_dataset(image_directory)
