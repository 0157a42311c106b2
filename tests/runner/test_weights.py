"""Pretrained weights: from --weights, from an nn.Module instance, or loaded by a model's builder."""

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn

import bench
import example_models
from bench.modeling.weights import read_weights
from bench.registry import lookup
from bench.storage.run_directory import get_checkpoint_path
from shared_runs import create_plan

MODEL = f"{example_models.__file__}:TwoLayers"
NORMALIZATION = {"mean": 0.3, "std": 0.4}


@pytest.fixture(scope="module")
def digits():
    images, labels = load_digits(return_X_y=True)
    return (images.reshape(-1, 8, 8) * 15).astype(np.uint8), labels


def normalize_images(images):
    return (torch.from_numpy(images)[:, None] / 255 - NORMALIZATION["mean"]) / NORMALIZATION["std"]


@pytest.fixture(scope="module")
def pretrained_model(digits):
    """Return a model that was trained outside the harness, on inputs normalized with NORMALIZATION."""
    images, labels = digits
    torch.manual_seed(0)
    model = example_models.TwoLayers((1, 8, 8), 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(25):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(normalize_images(images)), torch.from_numpy(labels)).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture
def state_dict():
    """Return untrained weights for MODEL."""
    return example_models.TwoLayers((1, 8, 8), 10).state_dict()


@pytest.fixture
def weights_path(tmp_path, state_dict):
    torch.save(state_dict, tmp_path / "net.pt")
    return tmp_path / "net.pt"


def assert_evaluated_without_training(result, model, images):
    stored = np.load(next((result.folder / "samples").glob("*TwoLayers-seed0.npz")))
    assert model(normalize_images(images[stored["row"]])).argmax(1).tolist() == stored["predicted"].tolist()
    row = result.summary.iloc[0]
    assert (row.epochs, row.trained_params, row.train_seconds, row.pretrained) == (0, 0, 0, True)
    torch.testing.assert_close(result.model(row.model).module.state_dict(), model.state_dict(), atol=0, rtol=0)


def save_with_metadata(state_dict, path):
    save_file(state_dict, path, {"mean": "[0.3]", "std": "0.4"})


def save_data_parallel_checkpoint(state_dict, path):
    prefixed_state_dict = {f"module.{name}": weight for name, weight in state_dict.items()}
    torch.save({"epoch": 3, "state_dict": prefixed_state_dict, **NORMALIZATION}, path)


@pytest.mark.parametrize(
    "file_name,save_weights,options",
    [
        ("net.pt", torch.save, NORMALIZATION),
        ("net.safetensors", save_file, NORMALIZATION),
        ("net.safetensors", save_with_metadata, {}),
        ("epoch=3.ckpt", save_data_parallel_checkpoint, {}),
    ],
)
def test_zero_epochs_evaluates_weights_file(
    run, no_html_report, tmp_path, digits, pretrained_model, file_name, save_weights, options
):
    path = tmp_path / file_name
    save_weights(pretrained_model.state_dict(), path)
    result = run(MODEL, dataset=digits, weights=path, epochs=0, **options)
    path.unlink()
    assert_evaluated_without_training(result, pretrained_model, digits[0])


@pytest.fixture(scope="module")
def instance_run(shared_run, digits, pretrained_model):
    return shared_run([pretrained_model, "linear"], dataset=digits, epochs=0, **NORMALIZATION)


def test_zero_epochs_evaluates_module_instance(instance_run, digits, pretrained_model):
    assert_evaluated_without_training(instance_run, pretrained_model, digits[0])


def test_zero_epochs_still_trains_untrained_model(instance_run):
    assert instance_run.summary.epochs[1] == 10
    assert not instance_run.summary.pretrained[1]


def test_report_labels_pretrained_model(instance_run):
    html = bench.report(instance_run).read_text()
    assert "TwoLayers (pretrained)" in html
    assert "Only TwoLayers had pretrained weights" in html


def test_weights_loaded_by_builder_are_fine_tuned(run, no_html_report, digits, pretrained_model):
    state_dict = pretrained_model.state_dict()

    def build_pretrained(input_shape, outputs):
        model = example_models.TwoLayers(input_shape, outputs)
        model.load_state_dict(state_dict)
        return model

    (row,) = run(build_pretrained, dataset=digits, epochs=1).summary.itertuples()
    assert row.pretrained
    assert row.recipe == "the default for fine-tuning"
    assert row.test_score > 0.9


class TestRunCheckpoint:
    @pytest.fixture(scope="class", params=["images", "table"])
    @classmethod
    def data_options(cls, request, house_table):
        return {"dataset": house_table, "target": "price"} if request.param == "table" else {}

    @pytest.fixture(scope="class")
    @classmethod
    def source_run(cls, shared_run, data_options):
        return shared_run("mlp-256", epochs=2, no_boosting=bool(data_options), **data_options)

    def test_restores_preprocessing(self, run, no_html_report, source_run, data_options):
        weights = get_checkpoint_path(source_run.folder, "mlp-256-seed0")
        result = run("mlp-256,linear", weights=f"mlp-256={weights}", epochs=0, **data_options)
        assert result.summary.test_score[0] == pytest.approx(source_run.summary.test_score[0])

    def test_evaluation_rejects_different_target(self, source_run, data_options, digits):
        images, labels = digits
        options = data_options | {"target": "area"} if data_options else {"dataset": (images, labels + 1)}
        weights = get_checkpoint_path(source_run.folder, "mlp-256-seed0")
        with pytest.raises(bench.BadInputError, match=r"--epochs 0 requires the targets of --weights .* to match"):
            create_plan("mlp-256", weights=weights, epochs=0, **options)


@pytest.fixture
def binary_task_options(tmp_path, digits, pretrained_model):
    """Return options that apply the 10-class `pretrained_model` to a dataset with 2 classes."""
    images, labels = digits
    torch.save(pretrained_model.state_dict(), tmp_path / "net.pt")
    return {"dataset": (images, labels % 2), "weights": tmp_path / "net.pt", **NORMALIZATION}


def test_mismatched_output_layer_is_retrained(run, no_html_report, binary_task_options):
    assert run(MODEL, **binary_task_options).summary.test_score[0] > 0.75


def test_mismatched_output_layer_fails_evaluation(run, no_html_report, binary_task_options):
    assert "must be trained" in run(MODEL, epochs=0, **binary_task_options).failures[0]


class FileCreatingPayload:
    """An object that creates the file `path` if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_missing_weights_file_is_rejected(tmp_path):
    with pytest.raises(bench.BadInputError, match="does not exist"):
        create_plan(MODEL, weights=tmp_path / "net.pt")


def test_truncated_weights_file_is_rejected(weights_path):
    weights_path.write_bytes(weights_path.read_bytes()[:900])
    with pytest.raises(bench.BadInputError, match="cannot be read"):
        create_plan(MODEL, weights=weights_path)


def test_pickled_code_is_rejected_without_execution(tmp_path):
    torch.save(FileCreatingPayload(tmp_path / "created"), tmp_path / "net.pt")
    with pytest.raises(bench.BadInputError, match="could run code"):
        create_plan(MODEL, weights=tmp_path / "net.pt")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    "options,message",
    [
        ({}, "does not specify its model's input normalization"),
        ({"mean": 128, "std": 64}, "for pixels from 0 to 1"),
        ({"models": "linear,mlp"}, "Specify the model for"),
        ({"models": "linear", **NORMALIZATION}, "does not match linear: missing keys"),
        ({"weights": None, "epochs": 0}, "only pretrained weights can be evaluated"),
    ],
)
def test_invalid_weights_options_are_rejected(in_process_model_stats, weights_path, options, message):
    with pytest.raises(bench.BadInputError, match=message):
        create_plan(**{"models": MODEL, "weights": weights_path} | options)


def test_table_requires_checkpoint_with_column_encoding(weights_path, house_table):
    with pytest.raises(bench.BadInputError, match="how table columns are encoded"):
        create_plan(MODEL, weights=weights_path, dataset=house_table, target="price")


def test_evaluating_module_instance_requires_normalization(in_process_model_stats, pretrained_model):
    with pytest.raises(bench.BadInputError, match="input normalization of TwoLayers is unknown"):
        create_plan(pretrained_model, epochs=0)


@pytest.fixture(scope="module")
def large_image_options():
    images = np.random.default_rng(0).integers(256, size=(30, 80, 80, 3), dtype=np.uint8)
    return {"models": f"{example_models.__file__}:build_depthwise_cnn", "dataset": (images, np.arange(30) % 2)}


@pytest.fixture(scope="module")
def downscaled_run(shared_run, large_image_options):
    return shared_run(epochs=1, image_size=16, **large_image_options)


def test_evaluating_large_images_requires_image_size(downscaled_run, large_image_options, tmp_path):
    torch.save(downscaled_run.model().module.state_dict(), tmp_path / "net.pt")
    with pytest.raises(bench.BadInputError, match="Set --image-size to the size"):
        create_plan(epochs=0, weights=tmp_path / "net.pt", **NORMALIZATION, **large_image_options)


def test_evaluating_checkpoint_rejects_different_image_size(downscaled_run, large_image_options):
    (checkpoint_path,) = (downscaled_run.folder / "checkpoints").iterdir()
    with pytest.raises(bench.BadInputError, match=r"trained on images of shape \[3, 16, 16\]"):
        create_plan(epochs=0, weights=checkpoint_path, **large_image_options)


def test_resume_rejects_different_weights(run, no_html_report, tmp_path, weights_path, pretrained_model):
    options = {"weights": weights_path, "epochs": 0, "out": tmp_path / "run", **NORMALIZATION}
    run(MODEL, **options)
    torch.save(pretrained_model.state_dict(), weights_path)
    with pytest.raises(bench.BadInputError, match="other weights"):
        run(MODEL, **options)


@pytest.mark.parametrize(
    "extra", [Namespace(lr=0.1), np.float64(0.9), np.ones(3), Path("runs"), FileCreatingPayload("created")], ids=type
)
def test_extra_objects_are_skipped_without_execution(tmp_path, monkeypatch, state_dict, extra):
    monkeypatch.chdir(tmp_path)
    torch.save({"state_dict": state_dict, "extra": extra}, "net.pt")
    torch.testing.assert_close(read_weights(Path("net.pt")).state_dict, state_dict)
    assert not Path("created").exists()


@pytest.fixture(scope="module")
def mlp_run(shared_run):
    return shared_run("mlp", epochs=1)


@pytest.fixture(params=["tuned", "low-rank", "mlp"])
def mlp_copy_options(request, mlp_run, tmp_path):
    """Return options that load the checkpoint of `mlp_run` into a copy of the MLP's file, for each recipe."""
    model_path = shutil.copy(lookup.get_model_registry()["mlp"].files[0], tmp_path / "copy.py")
    weights = get_checkpoint_path(mlp_run.folder, "mlp-seed0")
    return {"models": str(model_path), "weights": weights, "recipe": request.param}


def test_loaded_weights_are_not_reparameterized(run, no_html_report, mlp_run, mlp_copy_options):
    assert run(epochs=0, **mlp_copy_options).summary.test_score[0] == mlp_run.summary.test_score[0]


def test_rank_override_is_rejected_for_loaded_weights(mlp_copy_options):
    with pytest.raises(bench.BadInputError, match="--set rank=8 would replace the trained weights"):
        create_plan(set="rank=8", **mlp_copy_options)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch before 2.16 may load the legacy format")
def test_legacy_serialization_format_is_reported(tmp_path, state_dict):
    torch.save(state_dict, tmp_path / "net.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(bench.BadInputError, match=r"format from before PyTorch 1\.6"):
        read_weights(tmp_path / "net.pt")
