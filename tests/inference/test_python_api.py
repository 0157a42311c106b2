"""Tests of in-memory datasets, and of the trained model that the Python API returns."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset, TensorDataset

import bench
import example_models
from bench.config.options import Options, PythonObject
from bench.data.loading import load_dataset
from bench.training.evaluation import fit_temperature
from datafiles import load_test_dataset, stack_images
from tables import write_table


def to_float_tensor(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def load_data_info(dataset):
    return load_dataset(Options(dataset=PythonObject(dataset)), print).info


IMAGE_CONVERTERS = {
    "channels-first": lambda pixels: pixels.transpose(0, 3, 1, 2),
    "float-0-to-255": lambda pixels: pixels.astype(float),
    "tensor": to_float_tensor,
    "pillow": lambda pixels: list(map(Image.fromarray, pixels)),
}
parametrize_image_formats = pytest.mark.parametrize("convert", IMAGE_CONVERTERS.values(), ids=IMAGE_CONVERTERS)


@pytest.fixture(scope="module")
def labeled_images(make_labeled_images):
    return make_labeled_images(per_class=40)


@pytest.fixture(scope="module")
def pixels(labeled_images):
    return stack_images(labeled_images)[0]


@pytest.fixture(scope="module")
def labels(labeled_images):
    return stack_images(labeled_images)[1]


@pytest.fixture(scope="module")
def image_fingerprint(pixels, labels):
    return load_data_info((pixels, labels)).fingerprint


@pytest.fixture(scope="module")
def torchvision_dataset(labeled_images, write_image_directories, tmp_path_factory):
    from torchvision import datasets, transforms  # Imported lazily, because the import takes seconds.

    image_directory = write_image_directories(tmp_path_factory.mktemp("images"), labeled_images)
    return datasets.ImageFolder(image_directory, transforms.ToTensor())


@parametrize_image_formats
def test_image_format_preserves_fingerprint(pixels, labels, image_fingerprint, convert):
    assert load_data_info((convert(pixels), labels)).fingerprint == image_fingerprint


@parametrize_image_formats
def test_sample_list_matches_array_pair(pixels, labels, image_fingerprint, convert):
    assert load_data_info(list(zip(convert(pixels), labels, strict=True))).fingerprint == image_fingerprint


@pytest.mark.integration
def test_torch_dataset_matches_image_directory(torchvision_dataset):
    expected = load_test_dataset(torchvision_dataset.root).info.fingerprint
    assert load_data_info(torchvision_dataset).fingerprint == expected


@pytest.mark.parametrize(
    "dataset,message",
    [
        (np.zeros((9, 3)), "Pass a name, a path, a DataFrame"),
        ((np.zeros((9, 3)), np.zeros(8)), "9 inputs, but targets of shape"),
        ((np.zeros((9, 3)), [np.nan] * 9), "Sample 0 has no target"),
        ((np.zeros((9, 7, 8, 8)), np.arange(9)), "1, 3 or 4 channels"),
        ((np.zeros((9, 8, 8)), np.arange(9) / 2), "support only classification"),
        (TensorDataset(torch.zeros(1, 3, 224, 224).expand(10**8, -1, -1, -1)), "over half of the free memory"),
        (pd.DataFrame({"a": [1, 2]}), "specify the column to predict"),
    ],
)
def test_invalid_dataset_is_rejected(dataset, message):
    with pytest.raises(bench.BadInputError, match=message):
        load_data_info(dataset)


@pytest.fixture(scope="module")
def classifier(shared_run, pixels, labels):
    result = shared_run(f"{example_models.__file__}:ReturnsDict", dataset=(pixels, labels))
    return bench.load(result.folder).model("example_models.ReturnsDict")


@pytest.fixture(scope="module")
def predictions(classifier, pixels):
    return classifier.predict(pixels)


class TestImageClassifier:
    @parametrize_image_formats
    def test_image_format_preserves_predictions(self, classifier, pixels, predictions, convert):
        pd.testing.assert_frame_equal(classifier.predict(convert(pixels)), predictions)

    @parametrize_image_formats
    def test_predicts_unbatched_image(self, classifier, pixels, convert):
        pd.testing.assert_frame_equal(classifier.predict(convert(pixels)[0]), classifier.predict(pixels[:1]))

    def test_predicts_torch_dataset(self, classifier, torchvision_dataset):
        assert classifier.predict(Subset(torchvision_dataset, [0, 119])).label.tolist() == ["cat", "eel"]

    def test_predicts_list_of_paths(self, classifier, torchvision_dataset):
        paths = [path for path, _ in torchvision_dataset.samples[:2]]
        assert classifier.predict(paths).file[1] == paths[1]

    def test_predictions_have_column_per_class(self, predictions):
        assert list(predictions) == ["row", "label", "label_probability", "cat", "dog", "eel"]

    def test_predictions_are_accurate(self, predictions, labels):
        assert (predictions.label == labels).mean() > 0.9

    def test_label_is_most_probable_class(self, classifier, predictions):
        assert predictions.label.tolist() == predictions[classifier.classes].idxmax(axis=1).tolist()

    def test_module_reproduces_probabilities(self, classifier, pixels, predictions):
        logits = classifier.module(classifier.preprocess(pixels))["scores"].detach() / classifier.temperature
        np.testing.assert_allclose(logits.softmax(1), predictions[classifier.classes], atol=1e-5)

    @pytest.mark.usefixtures("predictions")
    def test_module_is_in_eval_mode(self, classifier):
        assert not classifier.module.training

    @pytest.mark.usefixtures("predictions")
    def test_module_has_no_forward_hooks(self, classifier):
        assert not classifier.module._forward_hooks

    def test_rejects_normalized_images(self, classifier, normalized_images):
        with pytest.raises(bench.BadInputError, match="unnormalized"):
            classifier.predict(normalized_images)

    def test_rejects_ambiguous_value_range(self, classifier, pixels):
        with pytest.raises(bench.BadInputError, match="range from 0 to 15"):
            classifier.predict(pixels // 16 * 1.0)


INTEGER_LABELS = torch.arange(120) // 40 * 10


@pytest.fixture(scope="module")
def normalized_images(pixels):
    return (to_float_tensor(pixels) - 0.5) / 0.2


@pytest.fixture(scope="module")
def normalized_classifier(shared_run, normalized_images):
    return shared_run(dataset=TensorDataset(normalized_images, INTEGER_LABELS)).model()


class TestNormalizedImageClassifier:
    def test_predicts_normalized_images(self, normalized_classifier, normalized_images):
        assert normalized_classifier.predict(normalized_images).label.tolist() == INTEGER_LABELS.tolist()

    def test_rejects_uint8_images(self, normalized_classifier, pixels):
        with pytest.raises(bench.BadInputError, match=r"trained on arrays with values from -2\.5"):
            normalized_classifier.predict(pixels)


@pytest.fixture(scope="module")
def csv_path(house_table, tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("houses"), house_table, "houses.csv")


@pytest.fixture(scope="module")
def csv_run(shared_run, csv_path):
    return shared_run(dataset=csv_path, target="price", no_boosting=True)


@pytest.fixture(scope="module")
def csv_predictions(csv_run, csv_path):
    return bench.predict(csv_run, csv_path).astype({"Id": int})


@pytest.fixture(scope="module")
def training_frame(house_table):
    return house_table.copy()


@pytest.fixture(scope="module")
def frame_run(shared_run, training_frame):
    return shared_run(dataset=training_frame, target="price", no_boosting=True)


class TestDataFrameRegressor:
    def test_score_matches_csv_run(self, frame_run, csv_run):
        assert frame_run.summary.test_score[0] == csv_run.summary.test_score[0]

    @pytest.mark.usefixtures("frame_run")
    def test_training_does_not_mutate_frame(self, training_frame, house_table):
        assert training_frame.equals(house_table)

    def test_predictions_ignore_row_and_column_order(self, csv_run, house_table, csv_predictions):
        permuted_table = house_table.sample(frac=1, random_state=0).iloc[:, ::-1]
        pd.testing.assert_frame_equal(bench.predict(csv_run, permuted_table).sort_index(), csv_predictions)

    def test_predicts_array(self, frame_run, house_table, csv_predictions):
        actual = frame_run.model().predict(house_table.drop(columns="price").to_numpy())
        np.testing.assert_allclose(actual.price, csv_predictions.price, rtol=1e-6)

    def test_predicts_series(self, frame_run, house_table, csv_predictions):
        assert frame_run.model().predict(house_table.iloc[3]).price[0] == pytest.approx(csv_predictions.price[3])

    @pytest.mark.parametrize("orient", ["records", "list"])
    def test_predicts_dicts(self, frame_run, house_table, csv_predictions, orient):
        pd.testing.assert_frame_equal(frame_run.model().predict(house_table.to_dict(orient)), csv_predictions)


@pytest.mark.parametrize("classes", [[False, True], [2, 10], ["row", "target"]])
def test_predictions_preserve_label_values(run, no_html_report, classes):
    inputs = np.random.default_rng(0).normal(size=(300, 4))
    inputs[:, 0] += 3 * np.sign(inputs[:, 0])
    targets = np.array(classes)[(inputs[:, 0] > 0).astype(int)]
    actual = bench.predict(run(dataset=(inputs, targets), no_boosting=True), torch.from_numpy(inputs))
    assert (actual.target == targets).all()
    # A class named "row" or "target" must not overwrite the column of that name.
    assert actual.shape[1] == 5
    assert actual.row[0] == 1


@pytest.mark.integration
@given(st.floats(0.2, 5))
def test_fit_temperature_recovers_true_temperature(temperature):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 6, generator=generator)
    targets = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert fit_temperature(logits * temperature, targets) == pytest.approx(temperature, rel=0.05)


def test_label_smoothed_models_are_calibrated(digits_run):
    assert (digits_run.summary.temperature < 0.7).all()
    assert (digits_run.summary.calibration_error < 0.04).all()


def test_notebook_html_contains_results_table(digits_run):
    assert "<th>Test accuracy</th>" in digits_run._repr_html_()


def test_notebook_html_escapes_model_name(run, no_html_report, model_file):
    html = run(model_file("<b>net"), epochs=1)._repr_html_()
    assert "<td>&lt;b&gt;net" in html
    assert "<b>" not in html
