"""Each recipe field affects training, and the built-in recipes set the expected fields."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from bench import Recipe
from bench.config.recipe import RECIPE_FIELDS
from bench.config.specs import PretrainedInputConfig
from bench.modeling.preprocessing import ImageNormalizer, fit_preprocessor
from bench.modeling.reparameterization import WhiteningTransform
from bench.recipes.defaults import FINE_TUNING_RECIPE, GENERAL_RECIPE, TABULAR_RECIPE, choose_recipe
from bench.recipes.resolution import RecipeOptions, TrialFactory, scale_recipe_to_dataset, scale_recipe_to_width
from bench.registry.lookup import get_model_registry, resolve_model_spec
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import ArchitectureInfo
from bench.tasks import CLASSIFICATION
from bench.training.estimator import build_trial_samples
from datafiles import load_test_dataset
from steps import make_random_images
from trials import get_epoch_losses, make_trial_requests, train_in_process

# For each field, a model and a value that differs from the value in its tuned recipe.
FIELD_OVERRIDES = {
    "epochs": ("cnn", 2),
    "batch_size": ("cnn", 8),
    "min_steps": ("cnn", 1),
    "optimizer": ("cnn", "adamw"),
    "lr": ("cnn", 0.001),
    "lr_width": ("mlp", 8),
    "muon_lr": ("cnn", 0.01),
    "momentum": ("cnn", 0.0),
    "weight_decay": ("mlp", 0.0),
    "schedule": ("cnn", "constant"),
    "warmup": ("cnn", 0.4),
    "hold": ("cnn", 0.0),
    "label_smoothing": ("cnn", 0.0),
    "flip": ("cnn", True),
    "shift": ("cnn", 0),
    "cutout": ("cnn", 0.3),
    "warp": ("cnn", 0.2),
    "jitter": ("cnn", 0.2),
    "inputs": ("cnn", "unit"),
    "damping": ("mlp", 5.0),
    "frequencies": ("mlp", 4),
    "components": ("mlp", 10),
    "first_resolution": ("cnn", 1.0),
    "resize": ("cnn", 24),
    "init": ("cnn", "torch"),
    "muon_on": ("cnn", "matrices"),
    "muon_decay": ("mlp", 5.0),
    "detail_fraction": ("mlp", 1.0),
    "centering": ("mlp", False),
}
SEPARATELY_TESTED_FIELDS = {"keep", "mode", "max_steps", "rank"}


@pytest.fixture(scope="module")
def compute_losses(tmp_path_factory, write_image_directories):
    """Return a function that trains a narrow model with recipe overrides and returns the losses of each epoch."""
    directory = tmp_path_factory.mktemp("recipe_fields")
    labeled_images = [(str(index % 3), image) for index, image in enumerate(make_random_images(90, 32, 32))]
    dataset = write_image_directories(directory / "data", labeled_images)
    requests = make_trial_requests(directory, models="mlp,cnn", dataset=dataset, set="width=6")
    requests_by_model = {request.trial.model.name: request for request in requests}

    def train(model_name, **recipe_overrides):
        request = requests_by_model[model_name]
        recipe = replace(request.trial.recipe, **{"epochs": 3} | recipe_overrides)
        trial = replace(request.trial, recipe=recipe)
        return get_epoch_losses(train_in_process(replace(request, trial=trial)))

    return train


@pytest.fixture(scope="module")
def get_default_losses(compute_losses):
    return cache(compute_losses)


def test_all_recipe_fields_are_covered():
    assert set(RECIPE_FIELDS) == {*FIELD_OVERRIDES, *SEPARATELY_TESTED_FIELDS}


@pytest.mark.integration
@pytest.mark.parametrize("model_name", ["mlp", "cnn"])
def test_losses_are_reproducible_without_overrides(compute_losses, get_default_losses, model_name):
    assert compute_losses(model_name) == get_default_losses(model_name)


@pytest.mark.integration
@pytest.mark.parametrize("field", FIELD_OVERRIDES)
def test_field_changes_losses(compute_losses, get_default_losses, field):
    model_name, value = FIELD_OVERRIDES[field]
    assert compute_losses(model_name, **{field: value}) != get_default_losses(model_name)


@pytest.mark.integration
@pytest.mark.parametrize("field", ["optimizer", "inputs", "init"])
def test_field_choices_produce_distinct_losses(compute_losses, field):
    convolution_choices = ("muon", "model", "identity")
    choices = [choice for choice in RECIPE_FIELDS[field].choices if choice not in convolution_choices]
    curves = {tuple(compute_losses("mlp", epochs=1, **{field: choice})) for choice in choices}
    assert len(curves) == len(choices)


@pytest.mark.integration
def test_cnn_resolution_increases_from_half_to_full(compute_losses, monkeypatch):
    image_sizes = []

    def record_image_size(model, inputs):
        if model.training:
            image_sizes.append(inputs[0].shape[-1])

    def make_recording_forward_fn(model, mode):
        model.register_forward_pre_hook(record_image_size)
        return model

    monkeypatch.setattr("bench.training.step.make_forward_fn", make_recording_forward_fn)
    compute_losses("cnn", epochs=10)
    assert list(dict.fromkeys(image_sizes)) == [16, 24, 32]


@pytest.fixture(scope="module")
def initialized_cnn():
    """Return the registry CNN after its initializer has run, and the images that the initializer received."""
    torch.manual_seed(0)
    entry = get_model_registry()["cnn"]
    model = entry.build((3, 32, 32), 10)
    images = ImageNormalizer.create_unit_scaler(3)(torch.from_numpy(make_random_images(200, 32, 32)))
    with torch.no_grad():
        entry.initialise(model, images)
    return model, images


def test_cnn_stem_is_frozen_whitening_with_both_signs(initialized_cnn):
    model, images = initialized_cnn
    features = model.stem(images).permute(1, 0, 2, 3).flatten(1)
    torch.testing.assert_close(features[:12].cov(), torch.eye(12), atol=0.02, rtol=0)
    torch.testing.assert_close(features[:12], -features[12:])
    assert not model.stem.weight.requires_grad


def test_cnn_block_is_initialized_to_identity(initialized_cnn):
    model, _ = initialized_cnn
    features = torch.randn(2, 24, 8, 8)
    torch.testing.assert_close(model.first[0](features)[:, :24], features)


COMMON_FIELDS = {"batch_size", "min_steps", "optimizer", "lr", "weight_decay", "schedule", "warmup", "label_smoothing"}
IMAGE_FIELDS = {*COMMON_FIELDS, "flip", "shift"}
MUON_FIELDS = {"muon_on", "muon_lr", "momentum"}
MLP_FIELDS = {*IMAGE_FIELDS, *MUON_FIELDS, "hold", "inputs", "frequencies", "components"}
CNN_FIELDS = {*IMAGE_FIELDS, "muon_lr", "momentum", "hold", "first_resolution"}
TABULAR_FIELDS = {*COMMON_FIELDS, *MUON_FIELDS, "epochs", "max_steps", "lr_width", "muon_decay", "keep", "centering"}


def get_non_default_fields(recipe):
    return {field for field, value in vars(recipe).items() if value != RECIPE_FIELDS[field].default}


@pytest.mark.parametrize(
    "model_name,recipe_name,expected_fields",
    [
        ("mlp", "tuned", {*MLP_FIELDS, "detail_fraction", "centering"}),
        ("mlp", "long", {*MLP_FIELDS, "detail_fraction", "centering", "epochs"}),
        ("mlp", "low-rank", {*MLP_FIELDS, "rank"}),
        ("cnn", "tuned", CNN_FIELDS),
        ("cnn", "long", {*CNN_FIELDS, "epochs", "warp", "jitter", "cutout", "resize"}),
    ],
)
def test_registry_recipe_sets_expected_fields(model_name, recipe_name, expected_fields):
    assert get_non_default_fields(get_model_registry()[model_name].recipes[recipe_name]) == expected_fields


@pytest.mark.parametrize(
    "recipe,expected_fields",
    [
        (GENERAL_RECIPE, IMAGE_FIELDS - {"batch_size"}),
        (FINE_TUNING_RECIPE, IMAGE_FIELDS - {"warmup"}),
        (TABULAR_RECIPE, TABULAR_FIELDS - {"warmup", "label_smoothing"}),
    ],
    ids=["general", "fine-tuning", "tabular"],
)
def test_default_recipe_sets_expected_fields(recipe, expected_fields):
    assert get_non_default_fields(recipe) == expected_fields


def resolve_tabular_epochs(model_name, row_count, requested_epochs=None):
    info = DataInfo("any", DatasetType.TABLE, CLASSIFICATION, [5], 2, counts={"train": row_count})
    factory = TrialFactory(info, RecipeOptions(epochs=requested_epochs))
    entry = get_model_registry()[model_name]
    return factory.build_trial(resolve_model_spec(model_name), entry, ArchitectureInfo(), {}, {}).recipe.epochs


@pytest.mark.parametrize("model_name", ["mlp", "mlp-table"])
@pytest.mark.parametrize("row_count,expected_epochs", [(1000, 60), (40_000, 60), (128_000, 20), (1_000_000, 10)])
def test_default_epochs_decrease_with_row_count(model_name, row_count, expected_epochs):
    assert resolve_tabular_epochs(model_name, row_count) == expected_epochs


@pytest.mark.parametrize("model_name", ["mlp", "mlp-table"])
@pytest.mark.parametrize("row_count", [1000, 40_000, 128_000, 1_000_000])
def test_requested_epochs_override_step_limit(model_name, row_count):
    assert resolve_tabular_epochs(model_name, row_count, requested_epochs=70) == 70


@pytest.mark.parametrize("image_size,shift,resize", [(16, 1, 24), (32, 3, 48), (128, 12, 96)])
def test_shift_and_resize_scale_with_image_size(image_size, shift, resize):
    info = DataInfo("any", DatasetType.IMAGES, CLASSIFICATION, [3, image_size, image_size], 2)
    recipe = choose_recipe(get_model_registry()["cnn"], "long", info).recipe
    assert (recipe.shift, recipe.resize) == (shift, resize)


def test_small_dataset_reduces_batch_size_and_learning_rates():
    recipe = scale_recipe_to_dataset(Recipe(batch_size=400, min_steps=10, lr=1.0, muon_lr=2.0), sample_count=1000)
    assert (recipe.batch_size, recipe.lr, recipe.muon_lr) == (100, 0.5, 1.0)


def test_narrow_model_increases_learning_rate():
    recipe = scale_recipe_to_width(Recipe(lr=1.0, lr_width=64, weight_decay=1.0), nn.Linear(16, 2))
    assert (recipe.lr, recipe.weight_decay) == (4, 0.25)


def preprocess_images(entry, images):
    pixels = torch.from_numpy(images)
    return fit_preprocessor(entry, None, Recipe(), pixels)(pixels)


def test_standardization_is_per_channel():
    images = make_random_images(200, 8, 8) // np.array([1, 2, 4], np.uint8)
    std, mean = torch.std_mean(preprocess_images(get_model_registry()["mlp"], images), (0, 2, 3))
    assert [*mean, *std] == pytest.approx([0, 0, 0, 1, 1, 1], abs=1e-3)


def test_pretrained_model_uses_pretraining_normalization():
    input_config = PretrainedInputConfig((0.5, 0.5, 0), (0.5, 0.25, 1), 8)
    entry = replace(get_model_registry()["mlp"], pretrained_inputs=input_config)
    white_images = np.full((2, 8, 8, 3), 255, np.uint8)
    assert preprocess_images(entry, white_images)[0, :, 0, 0].tolist() == pytest.approx([1, 2, 1])


def test_whitening_returns_centered_leading_component():
    brightness = np.arange(200, dtype=np.uint8)
    images = torch.from_numpy(make_random_images(200, 8, 8) // 8 + brightness[:, None, None, None])
    component = WhiteningTransform(images, Recipe(components=1))(images)[:, 0]
    assert abs(np.corrcoef(component, brightness)[0, 1]) > 0.99
    assert component.mean() == pytest.approx(0, abs=1e-3)


@pytest.fixture(scope="module")
def skewed_dataset(tmp_path_factory, house_table):
    path = tmp_path_factory.mktemp("skewed") / "incomes.csv"
    incomes = np.random.default_rng(0).lognormal(size=len(house_table))
    house_table[["price"]].assign(income=incomes).to_csv(path, index=False)
    return load_test_dataset(path, target="price")


def build_samples(dataset, inputs):
    return build_trial_samples(dataset, dataset.get_split(), Recipe(inputs=inputs))


def test_standardization_reduces_feature_skew(skewed_dataset):
    standardized_skew = stats.skew(build_samples(skewed_dataset, "standardise").inputs[:, 0])
    unit_skew = stats.skew(build_samples(skewed_dataset, "unit").inputs[:, 0])
    assert 2 * abs(standardized_skew) < unit_skew


def test_standardization_scales_regression_targets(skewed_dataset):
    samples = build_samples(skewed_dataset, "standardise")
    assert samples.get_loss_targets(samples.split.train).std() == pytest.approx(1, rel=0.01)


def test_unit_inputs_leave_regression_targets_unscaled(skewed_dataset):
    samples = build_samples(skewed_dataset, "unit")
    train_indices = samples.split.train
    assert samples.get_loss_targets(train_indices).tolist() == skewed_dataset.targets[train_indices].tolist()
