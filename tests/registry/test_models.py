"""The built-in models: architectures, recipes, checkpoints and accuracy on CIFAR-100."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import bench
from bench.config.options import RECIPES, Options
from bench.config.specs import ModelInstanceSpec
from bench.data.loading import load_dataset
from bench.modeling.summary import compute_model_stats
from bench.recipes.defaults import choose_recipe
from bench.registry import lookup
from bench.storage.data_info import DataInfo, DatasetType
from bench.tasks import CLASSIFICATION
from datafiles import require_local_dataset

CIFAR_SHAPE = (3, 32, 32)


def compute_stats(name, input_shape=CIFAR_SHAPE, num_classes=100):
    return compute_model_stats(ModelInstanceSpec(lookup.resolve_model_spec(name), input_shape, num_classes))


def build_reference_mlp(in_features=3072, num_classes=100):
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(in_features, 1024), nn.ReLU(), nn.Dropout(0.3)),
        *(nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(0.3)),
        nn.Linear(512, num_classes),
    )


def compute_reference_accuracy(run, options):
    """Return the test accuracy of the `mlp` checkpoint in the reference model, on CHW pixels divided by 255."""
    dataset = load_dataset(options, print)
    model = build_reference_mlp(dataset.inputs[0].size, dataset.info.outputs).eval()
    test_indices = dataset.get_split().test
    model.load_state_dict(load_file(run.folder / "checkpoints" / "mlp-seed0.safetensors"), strict=True)
    predictions = model(torch.from_numpy(dataset.inputs[test_indices]).permute(0, 3, 1, 2) / 255).argmax(1)
    return float(np.mean(predictions.numpy() == dataset.targets[test_indices]))


def test_mlp_stats_match_reference_values():
    model_stats = compute_stats("mlp")
    assert model_stats.params == 3_722_852
    assert [layer.params for layer in model_stats.layers] == [3_146_752, 524_800, 51_300]
    assert model_stats.flops == 2 * (3072 * 1024 + 1024 * 512 + 512 * 100)


def test_mlp_layers_match_reference_model():
    assert repr(lookup.get_model_registry()["mlp"].build(CIFAR_SHAPE, 100)) == repr(build_reference_mlp())


def test_cnn_has_at_most_one_million_parameters():
    assert compute_stats("cnn").params <= 1_000_000


def test_mlp_matches_explicit_tensor_operations():
    model = lookup.get_model_registry()["mlp"].build(CIFAR_SHAPE, 100).eval()
    images = torch.rand(5, *CIFAR_SHAPE)
    w1, b1, w2, b2, w3, b3 = model.parameters()
    hidden = (images.reshape(5, -1) @ w1.T + b1).clamp(min=0)
    torch.testing.assert_close(model(images), (hidden @ w2.T + b2).clamp(min=0) @ w3.T + b3)


def test_mlp_outputs_match_worked_example():
    model = lookup.get_model_registry()["mlp-256"].build((3,), 2, width=2)
    weights = [[0.1, 0.4, -0.2], [0.3, -0.1, 0.5]], [0.1, -0.1], [[0.2, -0.3], [-0.1, 0.6]], [0.0, 0.1]
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    inputs = torch.tensor([[0.5, 0.3, 0.8]])
    assert model[:3](inputs)[0].tolist() == pytest.approx([0.11, 0.42], abs=1e-6)
    assert model(inputs)[0].tolist() == pytest.approx([-0.104, 0.341], abs=1e-6)


@pytest.fixture(params=[0.1, 0.3, 0.9])
def dropout(request):
    torch.manual_seed(0)
    layer = bench.Dropout(request.param)
    assert layer.p == request.param
    return layer


def test_dropout_rescales_retained_values(dropout):
    assert dropout(torch.ones(999, 401)).unique().tolist() == pytest.approx([0, 1 / (1 - dropout.p)])


def test_dropout_rate_is_uniform_across_lanes(dropout):
    outputs = dropout(torch.ones(999, 401)).flatten()
    for lane in range(4):  # Each random integer provides four 16-bit lanes, one of which contains its sign bit.
        assert (outputs[lane::4] == 0).float().mean().item() == pytest.approx(dropout.p, abs=0.006)


def test_dropout_gradient_uses_forward_mask(dropout):
    inputs = torch.ones(999, 401, requires_grad=True)
    outputs = dropout(inputs)
    outputs.sum().backward()
    assert torch.equal(inputs.grad, outputs)


def test_dropout_is_identity_in_eval_mode(dropout):
    inputs = torch.ones(999, 401)
    assert torch.equal(dropout.eval()(inputs), inputs)


IMAGE_MODELS = [name for name, entry in lookup.get_model_registry().items() if not entry.tables_only]
INPUT_SHAPES = [(1, 8, 8), (1, 28, 28), (3, 17, 40)]


def choose_all_recipes(model_name, input_shape, allows_flip=False):
    entry = lookup.get_model_registry()[model_name]
    data_info = DataInfo("any", DatasetType.IMAGES, CLASSIFICATION, list(input_shape), 7, mirror=allows_flip)
    return {recipe_name: choose_recipe(entry, recipe_name, data_info).recipe for recipe_name in RECIPES}


@pytest.mark.integration
@pytest.mark.parametrize("name", IMAGE_MODELS)
@pytest.mark.parametrize("input_shape", INPUT_SHAPES, ids=str)
def test_image_model_adapts_to_input_shape(name, input_shape):
    assert compute_stats(name, input_shape, 7).flops > 0


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_recipe_epoch_counts(name):
    for input_shape in INPUT_SHAPES:
        recipes = choose_all_recipes(name, input_shape)
        assert recipes["long"].epochs > recipes["tuned"].epochs == recipes["plain"].epochs == 10


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_recipes_flip_only_if_dataset_allows(name):
    for input_shape in INPUT_SHAPES:
        assert not any(recipe.flip for recipe in choose_all_recipes(name, input_shape).values())
        assert choose_all_recipes(name, input_shape, allows_flip=True)["tuned"].flip


ZOO_MODELS = [
    "timm:resnet18",
    "timm:regnety_002",
    "timm:convnext_atto",
    "timm:efficientnet_b0",
    "timm:mobilenetv3_small_050",
    "timm:vit_tiny_patch16_224",
    "timm:mixer_s16_224",
    "timm:resmlp_12_224",
    "torchvision:resnet18",
    "torchvision:mobilenet_v3_small",
    "torchvision:regnet_x_400mf",
    "torchvision:convnext_tiny",
]


@pytest.mark.integration
@pytest.mark.parametrize("name", ZOO_MODELS)
@pytest.mark.parametrize("input_shape", [CIFAR_SHAPE, (1, 28, 28), (1, 8, 8)], ids=str)
def test_zoo_model_adapts_to_input_shape(name, input_shape):
    model_stats = compute_stats(name, input_shape, 10)
    assert model_stats.train_flops > 2 * model_stats.flops > 0


def test_mlp_checkpoint_reproduces_accuracy_in_reference_model(run, no_html_report):
    result = run("mlp", epochs=2)
    accuracy = compute_reference_accuracy(result, Options(dataset="digits"))
    assert accuracy == pytest.approx(result.summary.test_score[0])


@pytest.mark.slow
@pytest.mark.real_data
def test_cnn_reaches_expected_cifar100_accuracy_in_four_epochs(run, real_data, no_html_report):
    require_local_dataset("cifar100", real_data)
    assert 0.50 <= run("cnn", dataset="cifar100", data_dir=real_data, epochs=4).summary.test_score[0] <= 0.70


@pytest.mark.slow
@pytest.mark.real_data
class TestMlpOnCifar100:
    @pytest.fixture(scope="class")
    @staticmethod
    def mlp_run(shared_run, real_data):
        require_local_dataset("cifar100", real_data)
        return shared_run("mlp", dataset="cifar100", data_dir=real_data)

    def test_accuracy_is_in_expected_range(self, mlp_run):
        assert 0.30 <= mlp_run.summary.test_score[0] <= 0.40

    def test_all_parameters_are_trained(self, mlp_run):
        assert mlp_run.summary.trained_params[0] == mlp_run.sizes.trained_params[0] == 3_722_852

    def test_probabilities_are_calibrated(self, mlp_run):
        assert mlp_run.summary.calibration_error[0] < 0.03

    def test_dataset_counts_are_recorded(self, mlp_run):
        data_info = mlp_run.results.datasets["cifar100"]
        assert data_info.counts == {"train": 45_000, "val": 5000, "test": 10_000}
        assert data_info.test_copies == 10

    def test_checkpoint_reproduces_accuracy(self, mlp_run, real_data):
        accuracy = compute_reference_accuracy(mlp_run, Options(dataset="cifar100", data_dir=Path(real_data)))
        assert accuracy == pytest.approx(mlp_run.summary.test_score[0], abs=2e-4)

    def test_report_states_expected_range(self, mlp_run):
        assert "mlp is within its expected range of 30-40%" in bench.report(mlp_run).read_text()

    def test_results_have_current_format_version(self, mlp_run):
        assert json.loads((mlp_run.folder / "results.json").read_text())["format_version"] == 4
