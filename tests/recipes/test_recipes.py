"""Recipe selection by architecture, and user overrides of recipe fields."""

import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import bench
import example_models
from bench.config.parsing import parse_options
from bench.config.specs import ModelInstanceSpec
from bench.modeling.architecture import select_muon_weights
from bench.modeling.layers import initialize_weights
from bench.modeling.summary import compute_model_stats
from bench.recipes.defaults import choose_recipe
from bench.registry import lookup
from bench.reporting.overview import ReportData
from bench.reporting.summary import collect_caveats
from bench.runner.planning import plan_run
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import ModelFamily
from bench.tasks import CLASSIFICATION
from trials import get_epoch_losses, make_trial_requests, train_in_process

pytestmark = pytest.mark.usefixtures("no_html_report", "in_process_model_stats")
CIFAR_SHAPE = (3, 32, 32)
IMAGE_DATA_INFO = DataInfo("any", DatasetType.IMAGES, CLASSIFICATION, list(CIFAR_SHAPE), 10, mirror=True)


def compute_architecture(model, input_shape=CIFAR_SHAPE):
    return compute_model_stats(ModelInstanceSpec(lookup.resolve_model_spec(model), input_shape, 10)).structure


@pytest.mark.integration
@pytest.mark.parametrize(
    "model,family,uses_whitening,uses_progressive_resizing,optimizer",
    [
        (example_models.build_mlp_copy, ModelFamily.MLP, True, False, "thin"),
        (example_models.MlpClass, ModelFamily.MLP, True, False, "thin"),
        (example_models.WithoutBias, ModelFamily.MLP, True, False, "adamw"),
        (example_models.InputSkipConnection, ModelFamily.MLP, False, False, "matrices"),
        (example_models.ClampedInput, ModelFamily.MLP, False, False, "matrices"),
        (example_models.WeightReuse, ModelFamily.MLP, False, False, "matrices"),
        (example_models.NoisyInTraining, ModelFamily.MLP, False, False, "matrices"),
        (example_models.SmallResNet, ModelFamily.CNN_WITH_BATCH_NORM, False, True, "filters"),
        ("timm:test_resnet", ModelFamily.CNN_WITH_BATCH_NORM, False, False, "filters"),
        ("timm:regnety_002", ModelFamily.CNN_WITH_BATCH_NORM, False, False, "filters"),
        (example_models.FixedSize, ModelFamily.CNN_WITHOUT_BATCH_NORM, False, False, "filters"),
        ("torchvision:alexnet", ModelFamily.CNN_WITHOUT_BATCH_NORM, False, False, "adamw"),
        ("timm:test_efficientnet", ModelFamily.DEPTHWISE, False, False, "filters"),
        ("timm:test_convnext", ModelFamily.DEPTHWISE, False, False, "matrices"),
        ("timm:test_vit", ModelFamily.TOKEN_BASED, False, False, "matrices"),
        ("mixer", ModelFamily.TOKEN_BASED, False, False, "matrices"),
        (example_models.Lstm, ModelFamily.OTHER, False, False, "matrices"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_recipe_is_derived_from_architecture(model, family, uses_whitening, uses_progressive_resizing, optimizer):
    architecture = compute_architecture(model, (3, 64, 64) if model == "torchvision:alexnet" else CIFAR_SHAPE)
    recipe = choose_recipe(bench.ModelEntry("any", print), "tuned", IMAGE_DATA_INFO, architecture).recipe
    assert architecture.family is family
    assert not architecture.is_trained
    assert (recipe.inputs == "whiten") == uses_whitening
    assert (recipe.first_resolution < 1) == uses_progressive_resizing
    assert (recipe.muon_on if recipe.optimizer == "muon" else recipe.optimizer) == optimizer


@pytest.mark.integration
def test_equivalent_mlp_definitions_train_identically(tmp_path):
    models = ["mlp", example_models.build_mlp_copy, example_models.MlpClass]
    requests = make_trial_requests(tmp_path, models=models, dataset="digits", epochs=2, set="components=20")
    registry_record, *user_records = map(train_in_process, requests)
    for record in user_records:
        assert get_epoch_losses(record) == get_epoch_losses(registry_record)
        assert record.test_score == registry_record.test_score
        assert record.trained_params == registry_record.trained_params == record.params


@pytest.mark.integration
def test_whitening_supports_first_layer_without_bias(tmp_path):
    (request,) = make_trial_requests(tmp_path, models=example_models.WithoutBias, dataset="digits", epochs=3)
    assert request.trial.recipe.inputs == "whiten"
    assert train_in_process(request).test_score > 0.8


@pytest.fixture(scope="module")
def derived_cnn_recipe():
    """Return the recipe for the `cnn` architecture in an entry that declares no recipes."""
    user_entry = bench.ModelEntry("user", lookup.get_model_registry()["cnn"].build)
    data_info = replace(IMAGE_DATA_INFO, counts={"train": 45_000})
    return choose_recipe(user_entry, "tuned", data_info, compute_architecture("cnn")).recipe


def test_derived_cnn_recipe_matches_registry_recipe(derived_cnn_recipe):
    expected_recipe = lookup.get_model_registry()["cnn"].recipes["tuned"]
    assert replace(derived_cnn_recipe, init="model", min_steps=16) == expected_recipe


def test_derived_cnn_recipe_matches_registry_initialization(derived_cnn_recipe):
    registry_entry = lookup.get_model_registry()["cnn"]
    images = torch.randn(50, *CIFAR_SHAPE)
    state_dicts = []
    for entry, recipe in [
        (registry_entry, registry_entry.recipes["tuned"]),
        (bench.ModelEntry("user", registry_entry.build), derived_cnn_recipe),
    ]:
        torch.manual_seed(0)
        model = entry.build(CIFAR_SHAPE, 10)
        initialize_weights(entry, model, recipe, images)
        state_dicts.append(model.state_dict())
    torch.testing.assert_close(*state_dicts)


def test_initialization_skips_frozen_filters():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3)).requires_grad_(False)
    model[0].weight.sign_()
    initial_state = {name: weight.clone() for name, weight in model.state_dict().items()}
    initialize_weights(
        bench.ModelEntry("any", print), model, bench.Recipe(init="identity"), torch.randn(9, *CIFAR_SHAPE)
    )
    torch.testing.assert_close(model.state_dict(), initial_state)


@pytest.mark.integration
def test_muon_excludes_embeddings_and_head():
    model = lookup.load_model_entry(lookup.resolve_model_spec("timm:test_vit")).build(CIFAR_SHAPE, 10, depth=1)
    muon_weights = select_muon_weights(list(model.parameters()), bench.Recipe(optimizer="muon", muon_on="matrices"))
    names = [
        name for name, weight in model.named_parameters() if any(weight is muon_weight for muon_weight in muon_weights)
    ]
    assert names == [f"blocks.0.{layer}.weight" for layer in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")]


def plan_recipes(models, **options):
    plan = plan_run(parse_options(models=models, **{"dataset": "digits", "measure": "accuracy"} | options), print)
    return [trial.recipe for trial in plan.trials]


@pytest.fixture(params=["images", "table"])
def dataset_options(request, house_table):
    if request.param == "images":
        return {"dataset": "digits"}
    return {"dataset": house_table, "target": "price", "no_boosting": True}


DECLARED_RECIPE_SOURCE = """
import bench, example_models
NET = bench.ModelEntry("net", example_models.TwoLayers, recipes={"tuned": bench.Recipe(lr=0.5)})
"""


def test_declared_recipe_is_used(tmp_path, dataset_options):
    (tmp_path / "net.py").write_text(DECLARED_RECIPE_SOURCE)
    assert plan_recipes(f"{tmp_path}/net.py:NET", **dataset_options) == [bench.Recipe(lr=0.5)]


@pytest.mark.integration
def test_source_model_recipe_is_adapted_to_each_model():
    models = ["cnn", example_models.SmallResNet, "mlp"]
    cnn_recipe, resnet_recipe, mlp_recipe = plan_recipes(models, recipe="cnn", image_size=32)
    assert [cnn_recipe] == [resnet_recipe] == plan_recipes("cnn", image_size=32)
    assert mlp_recipe == replace(cnn_recipe, first_resolution=1.0)


def test_source_model_whitening_is_disabled_for_cnn():
    assert plan_recipes("cnn", recipe="mlp") == [replace(plan_recipes("mlp")[0], inputs="standardise")]


@pytest.mark.integration
def test_user_model_can_be_recipe_source():
    assert plan_recipes(["mlp", example_models.Lstm], recipe="Lstm") == 2 * plan_recipes(example_models.Lstm)


def test_unknown_recipe_error_suggests_closest_name():
    with pytest.raises(bench.BadInputError, match="Did you mean cnn"):
        plan_recipes("mlp", recipe="cnnn")


def has_recipe_caveat(result):
    return any("recipes differ" in caveat for caveat in collect_caveats(ReportData([result])))


def test_different_recipes_add_caveat(run):
    assert has_recipe_caveat(run(["linear", example_models.Lstm], epochs=1))


def test_common_recipe_adds_no_caveat(run):
    assert not has_recipe_caveat(run(["linear", example_models.Lstm], epochs=1, recipe="linear"))


def test_default_tabular_recipe_adds_no_caveat(run, house_table):
    assert not has_recipe_caveat(run("linear,mlp-256", epochs=1, dataset=house_table, target="price"))


@pytest.mark.integration
@pytest.mark.parametrize("overrides", [{"lr": 0.01}, {"weight_decay": 0.3}, {"batch_size": 1}], ids=str)
def test_overrides_are_not_rescaled(tmp_path, dataset_options, overrides):
    request = make_trial_requests(tmp_path, models="mlp-256", epochs=1, set=overrides, **dataset_options)[0]
    assert overrides.items() <= vars(train_in_process(request).recipe).items()


@pytest.mark.integration
def test_large_batch_size_override_is_not_reduced(tmp_path):
    (request,) = make_trial_requests(tmp_path, models="mlp-256", dataset="digits", epochs=1, set="batch_size=512")
    assert train_in_process(request).recipe.batch_size == 512


def test_batch_size_above_sample_count_is_unsupported(tmp_path, house_table):
    options = {"dataset": house_table, "target": "price", "epochs": 1, "set": "batch_size=512"}
    request = make_trial_requests(tmp_path, models="mlp-256", **options)[0]
    assert str(request.status) == "unsupported: batch_size=512 exceeds the 173 training samples"


@pytest.mark.integration
@pytest.mark.parametrize("overrides,expected_muon_lr", [({"lr": 0.016}, 0.16), ({"lr": 0.016, "muon_lr": 0.05}, 0.05)])
def test_lr_override_scales_default_muon_lr(tmp_path, overrides, expected_muon_lr):
    (request,) = make_trial_requests(tmp_path, models="cnn", dataset="digits", epochs=1, set={"width": 4, **overrides})
    recipe = train_in_process(request).recipe
    assert (recipe.lr, recipe.muon_lr) == (0.016, pytest.approx(expected_muon_lr))


def test_muon_override_selects_matrix_weights():
    assert plan_recipes("mlp-256", set="optimizer=muon")[0].muon_on == "matrices"


def test_resize_override_disables_whitening():
    assert plan_recipes(example_models.build_mlp_copy, set="resize=4")[0].inputs == "standardise"


def test_shift_of_image_size_is_unsupported(tmp_path):
    (request,) = make_trial_requests(tmp_path, models="linear", dataset="digits", set="shift=8")
    assert "must be less than the image size" in request.status.reason


# Each import advances the clock by an hour. The script prints the training time of each trial in whole hours.
IMPORT_DETECTION_SCRIPT = """
import pickle, sys, time
import bench.workers.preload
from pathlib import Path
from bench.device import CPU
from bench.training.trial import run_trial

class ImportCounter:
    count = 0
    def find_spec(self, *arguments):
        ImportCounter.count += 1

requests = pickle.loads(Path(sys.argv[1]).read_bytes())
real_perf_counter = time.perf_counter
time.perf_counter = lambda: real_perf_counter() + 3600 * ImportCounter.count
sys.meta_path.insert(0, ImportCounter())
print([run_trial(request, CPU, lambda _: None).train_seconds // 3600 for request in requests], flush=True)
"""


@pytest.mark.integration
def test_train_seconds_excludes_imports(tmp_path, house_table):
    requests = make_trial_requests(
        tmp_path / "images", models="linear,mixer,cnn", dataset="digits", epochs=1, set="width=8"
    )
    requests += make_trial_requests(tmp_path / "table", models="linear", dataset=house_table, target="price", epochs=1)
    (tmp_path / "requests").write_bytes(pickle.dumps(requests))
    command = [sys.executable, "-c", IMPORT_DETECTION_SCRIPT, tmp_path / "requests"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.strip() == str([0.0] * 5), process.stderr
