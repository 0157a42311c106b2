"""Tests of the directory layouts, label tables and array formats in which image datasets are distributed."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import bench
from bench import BadInputError
from datafiles import CLASSES, get_split_contents, load_test_dataset, stack_images
from tables import format_summary_and_warnings, write_table

pytestmark = pytest.mark.usefixtures("no_html_report")


@pytest.fixture(scope="module")
def images_by_split(make_labeled_images):
    return {"train": make_labeled_images(), "test": make_labeled_images(per_class=5, seed=1)}


@pytest.fixture(scope="module")
def expected_fingerprint(images_by_split):
    train, test = map(stack_images, images_by_split.values())
    return load_test_dataset(train, test=test).info.fingerprint


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def write_layout(data_directory, images_by_split):
    """Return a function that writes 60 training and 15 test images to path patterns, and returns their label table."""

    def write_images(train_pattern, test_pattern=None):
        rows = []
        for split, pattern in (("train", train_pattern), ("test", test_pattern)):
            if pattern is None:
                continue
            for label, pixels in images_by_split[split]:
                relative_path = pattern.format(label=label, index=len(rows))
                path = data_directory / relative_path
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)
                rows.append({"file": relative_path, "label": label, "set": split})
        return pd.DataFrame(rows)

    return write_images


@pytest.mark.parametrize(
    "train_pattern,test_pattern",
    [
        ("seg_train/seg_train/{label}/{index}.png", "seg_test/seg_test/{label}/{index}.png"),
        ("training_set/training_set/{label}/{index}.png", "test_set/{label}/{index}.png"),
        ("archive/v2/TrainData/{label}/{index}.png", "archive/v2/TestData/{label}/{index}.png"),
        ("cars_train/{label}/images/{index}.png", "cars_test/{label}/{index}.png"),
        ("{label}/train/{index}.png", "{label}/test/{index}.png"),
    ],
)
def test_split_directories_are_detected(
    data_directory, write_layout, expected_fingerprint, train_pattern, test_pattern
):
    write_layout(train_pattern, test_pattern)
    assert load_test_dataset(data_directory).info.fingerprint == expected_fingerprint


def test_explicit_test_directory_is_used(data_directory, write_layout, expected_fingerprint):
    write_layout("a/{label}/{index}.png", "b/{label}/{index}.png")
    assert load_test_dataset(data_directory / "a", test=data_directory / "b").info.fingerprint == expected_fingerprint


@pytest.mark.parametrize(
    "train_pattern,test_pattern,message",
    [
        ("train/{index}.png", "test/{index}.png", "no labels"),
        ("train/images/{index}.png", "test/images/{index}.png", "no labels"),
        ("dogs_train/{index}.png", "dogs_test/{index}.png", "no labels"),
        ("{label}/{index}.png", "test/{label}/{index}.png", "is named like a split"),
        ("val/{label}/{index}.png", "test/{label}/{index}.png", "is named like a split"),
    ],
)
def test_split_name_is_rejected_as_class(data_directory, write_layout, train_pattern, test_pattern, message):
    write_layout(train_pattern, test_pattern)
    with pytest.raises(BadInputError, match=message):
        load_test_dataset(data_directory)


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("bullet_train", "cat", "test_tube"), ("invalid", "valid"), ("..a", "b")]
)
def test_class_names_resembling_reserved_names_are_kept(
    tmp_path, make_labeled_images, write_image_directories, classes
):
    dataset = load_test_dataset(write_image_directories(tmp_path, make_labeled_images(classes)))
    assert dataset.info.classes == list(classes)


def test_summary_counts_unlabeled_images(data_directory, write_layout):
    write_layout("train/{label}/{index}.png", "test/{index}.png")
    summary = format_summary_and_warnings(load_test_dataset(data_directory))
    assert "15 images have no label and were skipped, in test/" in summary


def test_summary_lists_hidden_class_directory(data_directory, write_layout):
    write_layout("train/{label}/{index}.png")
    (data_directory / "train" / "eel").rename(data_directory / "train" / ".eel")
    assert "skipped: train/.eel" in format_summary_and_warnings(load_test_dataset(data_directory))


@pytest.fixture
def label_table(write_layout):
    return write_layout("images_part_1/{index}.png", "images_part_2/{index}.png")


@pytest.fixture
def ambiguous_label_table(data_directory, label_table):
    """Write a label table that has file stems instead of paths, and two candidate target columns."""
    table = label_table.assign(file=range(75), age=7).rename(columns={"label": "dx"})
    return write_table(data_directory, table, "labels.csv", sep=";")


def test_label_table_assigns_labels_and_splits(data_directory, label_table, expected_fingerprint):
    write_table(data_directory, label_table, "labels.csv")
    assert load_test_dataset(data_directory).info.fingerprint == expected_fingerprint


def test_ambiguous_label_column_is_rejected(data_directory, ambiguous_label_table):
    with pytest.raises(BadInputError, match="--target: dx, age"):
        load_test_dataset(data_directory)


def test_target_option_selects_label_column(data_directory, ambiguous_label_table, expected_fingerprint):
    assert load_test_dataset(data_directory, target="dx").info.fingerprint == expected_fingerprint


def test_label_row_without_image_is_rejected(data_directory, label_table):
    write_table(data_directory, label_table.replace("images_part_1/3.png", "missing.png"), "labels.csv")
    with pytest.raises(BadInputError, match=r"line 5, column 'file': 'missing.png' matches no images"):
        load_test_dataset(data_directory)


def test_label_table_per_split_is_detected(data_directory, write_layout, expected_fingerprint):
    table = write_layout("train/{index}.png", "test/{index}.png")
    for split, rows in table.groupby("set"):
        write_table(
            data_directory, rows.assign(file=rows.file.str.split("/").str[1]).drop(columns="set"), f"{split}.csv"
        )
    write_table(data_directory, table.assign(label="cat"), "sample_submission.csv")
    assert load_test_dataset(data_directory).info.fingerprint == expected_fingerprint


@pytest.mark.integration
def test_label_table_groups_images_by_patient(data_directory, write_layout):
    table = write_layout("{index}.png").assign(patient_id=np.arange(60) // 3)
    write_table(data_directory, table.drop(columns="set"), "labels.csv")
    assert sum(table.patient_id[indices].nunique() for indices in load_test_dataset(data_directory).get_split()) == 20


def test_tiny_imagenet_annotations_label_validation_split(data_directory, write_layout):
    val_table = write_layout("train/{label}/images/{index}.png", "val/images/{index}.png")[60:]
    lines = [f"{row.file.rpartition('/')[2]}\t{row.label}\t0\t0\t9\t9\n" for row in val_table.itertuples()]
    (data_directory / "val" / "val_annotations.txt").write_text("".join(lines))
    dataset = load_test_dataset(data_directory)
    val_indices = dataset.get_split().val
    assert dataset.info.classes == CLASSES
    assert len(val_indices) == 15
    # The brightest channel of a synthetic image is its class index.
    assert dataset.targets[val_indices].tolist() == dataset.inputs[val_indices].mean((1, 2)).argmax(1).tolist()


@pytest.fixture(params=[("{}_images", "{}_labels"), ("x_{}", "y_{}")], ids=["medmnist", "keras"])
def npz_path(request, tmp_path, make_labeled_images):
    inputs_key, labels_key = request.param
    arrays = {}
    for seed, split in enumerate(("train", "val", "test")):
        arrays[inputs_key.format(split)] = stack_images(make_labeled_images(seed=seed))[0]
        arrays[labels_key.format(split)] = np.arange(60)[:, None] // 20
    np.savez(tmp_path / "arrays.npz", **arrays)
    return tmp_path / "arrays.npz"


def test_npz_splits_are_detected(npz_path):
    assert load_test_dataset(npz_path).info.counts == {"train": 60, "val": 60, "test": 60}


def test_run_records_npz_split_counts(npz_path, run, no_html_report):
    assert run(dataset=npz_path).results.datasets["arrays"].counts == {"train": 60, "val": 60, "test": 60}


def test_predict_reads_npz(npz_path, run):
    assert bench.predict(run(dataset=npz_path), npz_path).label.tolist() == (np.arange(60) // 20).tolist()


def test_npz_object_array_is_rejected(tmp_path):
    np.savez(tmp_path / "objects.npz", images=np.array([object()]), labels=[0])
    with pytest.raises(BadInputError, match="Expected numeric arrays"):
        load_test_dataset(tmp_path / "objects.npz")


PIXEL_AXES_BY_SHAPE = {"3,12,12": (0, 3, 1, 2), "12,12,3": (0, 1, 2, 3)}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, make_labeled_images, write_image_directories):
    return write_image_directories(tmp_path_factory.mktemp("images"), make_labeled_images())


@pytest.fixture(params=PIXEL_AXES_BY_SHAPE)
def input_shape(request):
    return request.param


@pytest.fixture
def pixel_table_path(tmp_path, make_labeled_images, input_shape):
    pixels, labels = stack_images(make_labeled_images())
    table = pd.DataFrame(pixels.transpose(PIXEL_AXES_BY_SHAPE[input_shape]).reshape(60, -1)).add_prefix("pixel")
    return write_table(tmp_path, table.assign(id=range(100, 160), label=labels))


class TestPixelTable:
    @pytest.mark.integration
    def test_matches_image_files(self, pixel_table_path, input_shape, image_directory):
        dataset = load_test_dataset(pixel_table_path, target="label", input_shape=input_shape)
        assert get_split_contents(dataset) == get_split_contents(load_test_dataset(image_directory))

    def test_predictions_match_image_files(self, pixel_table_path, input_shape, image_directory, run):
        result = run("cnn", dataset=pixel_table_path, target="label", input_shape=input_shape, set="width=8", epochs=2)
        predictions = bench.predict(result, pixel_table_path)
        assert predictions.id[0] == "100"
        expected_probabilities = sorted(bench.predict(result, image_directory)["cat"])
        assert sorted(predictions["cat"]) == pytest.approx(expected_probabilities, abs=1e-5)

    def test_wrong_input_shape_is_rejected(self, pixel_table_path):
        with pytest.raises(BadInputError, match=r"requires 64 pixels.*432 columns"):
            load_test_dataset(pixel_table_path, target="label", input_shape="1,8,8")


TEN_BIT_LABELS = np.repeat(CLASSES, 30)


@pytest.fixture(scope="module")
def ten_bit_directory(tmp_path_factory, write_image_directories):
    """Return a directory of 16-bit image files whose values use only 10 bits."""
    rng = np.random.default_rng(0)
    labeled_images = [
        (label, (rng.integers(340, size=(8, 8)) + 340 * CLASSES.index(label)).astype(np.uint16))
        for label in TEN_BIT_LABELS
    ]
    return write_image_directories(tmp_path_factory.mktemp("ten_bit"), labeled_images)


@pytest.fixture(scope="module")
def ten_bit_run(shared_run, ten_bit_directory):
    return shared_run("mlp-256", dataset=ten_bit_directory)


def test_ten_bit_images_use_full_uint8_range(ten_bit_directory):
    inputs = load_test_dataset(ten_bit_directory).inputs
    assert (inputs.min(), inputs.max()) == (0, 254)


def test_predict_uses_training_white_level(ten_bit_run, ten_bit_directory):
    assert (bench.predict(ten_bit_run, ten_bit_directory).label == TEN_BIT_LABELS).mean() > 0.9


def test_predict_rejects_values_above_white_level(ten_bit_run, tmp_path):
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(tmp_path / "twelve_bit.png")
    with pytest.raises(BadInputError, match="exceeds the white level 1023 of the training images"):
        bench.predict(ten_bit_run, tmp_path / "twelve_bit.png")
