"""Models from timm and torchvision."""

import re

import pytest
import torch

import bench
from bench.cli.terminal import print_run
from bench.config.specs import ModelInstanceSpec
from bench.modeling.summary import compute_model_stats
from bench.recipes.defaults import choose_recipe
from bench.registry import lookup
from bench.storage.data_info import DataInfo, DatasetType
from bench.storage.records import ArchitectureInfo
from bench.tasks import CLASSIFICATION
from bench.training.step import TrainStep
from trials import make_trial_requests, train_in_process

pytestmark = pytest.mark.integration  # Importing timm takes seconds.
CIFAR_SHAPE = (3, 32, 32)
IMAGE_DATA_INFO = DataInfo("any", DatasetType.IMAGES, CLASSIFICATION, list(CIFAR_SHAPE), 7)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "mixer_s16_224", "resmlp_12_224"])
def test_patch_model_has_64_tokens_on_cifar(name):
    model = lookup.load_model_entry(lookup.resolve_model_spec(f"timm:{name}")).build(CIFAR_SHAPE, 10)
    assert (model.patch_embed if "vit" in name else model.stem).num_patches == 64


@pytest.mark.parametrize("name,expected_lr", [("timm:resnet18", 3e-3), ("timm:convnext_atto", 2e-4)])
def test_fine_tuning_lr_depends_on_family(name, expected_lr):
    entry = lookup.load_model_entry(lookup.resolve_model_spec(name, pretrained=True))
    assert choose_recipe(entry, "tuned", IMAGE_DATA_INFO, ArchitectureInfo(is_trained=True)).recipe.lr == expected_lr


@pytest.mark.parametrize(
    "name,input_shape,modification",
    [
        ("timm:test_vit", (3, 96, 96), "patches of 12 pixels"),
        ("timm:test_vit", (3, 160, 160), ""),
        ("timm:test_convnext", (3, 8, 8), "images enlarged to 32 x 32"),
        ("timm:xcit_nano_12_p16_224", CIFAR_SHAPE, ""),
        ("timm:test_resnet", (1, 8, 8), ""),
        ("torchvision:squeezenet1_1", (1, 32, 32), "grey repeated in three channels"),
        ("torchvision:mobilenet_v3_small", CIFAR_SHAPE, "BatchNorm's momentum raised to 0.1"),
        ("resnet18", (3, 8, 8), "a 3 x 3 stem without stride or pooling"),
    ],
)
def test_architecture_modification_is_recorded(name, input_shape, modification):
    model_stats = compute_model_stats(ModelInstanceSpec(lookup.resolve_model_spec(name), input_shape, 10))
    assert (model_stats.model, model_stats.altered) == (name, modification)
    assert model_stats.label == (f"{name} (altered)" if modification else name)


@pytest.fixture(scope="module")
def modified_vit_run(shared_run):
    options = {"epochs": 1, "modes": "fp32", "time_budget": 0.01, "batch_sizes": 4, "set": "depth=1"}
    return shared_run("timm:test_vit", measure="size,speed,accuracy,layers", **options)


@pytest.fixture
def terminal_output(modified_vit_run, capsys):
    print_run(modified_vit_run)
    return capsys.readouterr().out


def test_terminal_describes_modification(terminal_output):
    assert "timm:test_vit is altered: patches of 2 pixels" in terminal_output


def test_modified_model_is_labeled_in_all_outputs(modified_vit_run, terminal_output):
    text = terminal_output[terminal_output.index("Samples/s") :]
    text += re.sub(r"<pre>.*?</pre>", "", bench.report(modified_vit_run).read_text(), flags=re.S)
    text += "".join(map(str, bench.compare(modified_vit_run, modified_vit_run).changes))
    assert "timm:test_vit (altered)" in text
    assert not re.findall(r".{20}timm:test_vit(?! \(altered\)| is altered|-seed).{20}", text)


def test_modification_is_in_all_data_frames(modified_vit_run):
    frames = (modified_vit_run.summary, modified_vit_run.throughput, modified_vit_run.sizes)
    assert [set(frame.altered) for frame in frames] == [{"patches of 2 pixels"}] * 3


def test_modified_model_runs_without_failures(modified_vit_run):
    assert not modified_vit_run.failures


def test_training_benchmark_reports_muon(modified_vit_run, terminal_output):
    assert "Muon (slower than AdamW) in the training of" in terminal_output
    assert modified_vit_run.throughput.optimizer[0] == "muon"


def test_mobilenet_learns_in_two_epochs(tmp_path, in_process_model_stats):
    (request,) = make_trial_requests(tmp_path, models="torchvision:mobilenet_v3_small", dataset="digits", epochs=2)
    assert train_in_process(request).val_score > 0.3


def test_pretrained_model_name_has_marker():
    assert "pretrained" in lookup.resolve_model_spec("timm:resnet18.a1_in1k", pretrained=True).name


def test_pretrained_model_uses_pretraining_preprocessing():
    entry = lookup.load_model_entry(lookup.resolve_model_spec("timm:resnet18.a1_in1k", pretrained=True))
    assert entry.pretrained_inputs.mean == (0.485, 0.456, 0.406)
    assert choose_recipe(entry, "tuned", IMAGE_DATA_INFO).recipe.resize == 224


def test_mixer_with_resized_patches_matches_timm():
    import timm

    build = lookup.load_model_entry(lookup.resolve_model_spec("timm:mixer_s16_224")).build
    torch.manual_seed(0)
    actual_model = build(CIFAR_SHAPE, 10)
    torch.manual_seed(0)
    expected_model = timm.models.MlpMixer(10, 32, patch_size=4, num_blocks=8, embed_dim=512)
    torch.testing.assert_close(actual_model.state_dict(), expected_model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["timm:resnet18", "torchvision:resnet18", "resnet18"])
def test_weights_are_random_by_default(name):
    build = lookup.load_model_entry(lookup.resolve_model_spec(name)).build
    assert not torch.equal(build(CIFAR_SHAPE, 10).layer2[0].conv1.weight, build(CIFAR_SHAPE, 10).layer2[0].conv1.weight)


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    """Return a directory with a timm model in the Hugging Face Hub format. Hub downloads are mocked to read from it."""
    import timm
    from timm.models._hub import save_for_hf

    save_for_hf(timm.create_model("test_resnet"), tmp_path / "hub", safe_serialization=True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name, revision: tmp_path / "hub" / name)
    return tmp_path / "hub"


def test_hub_reference_resolves_to_timm_model(hub_directory):
    hub_spec, timm_spec = map(lookup.resolve_model_spec, ["timm:hf-hub:ORG/NAME", "timm:test_resnet"])
    hub_stats, timm_stats = (
        compute_model_stats(ModelInstanceSpec(spec, CIFAR_SHAPE, 10)) for spec in (hub_spec, timm_spec)
    )
    assert not lookup.is_user_model(hub_spec)
    assert hub_stats.params == timm_stats.params


def test_pretrained_weights_are_not_needed_after_training(hub_directory, tmp_path, monkeypatch, in_process_model_stats):
    options = {"dataset": "digits", "epochs": 1, "pretrained": True, "set": "resize=16"}
    (request,) = make_trial_requests(tmp_path / "run", models=f"timm:local-dir:{hub_directory}", **options)
    begin_epoch = TrainStep.begin_epoch

    def remove_weights_and_begin_epoch(step, seed, epoch):
        (hub_directory / "model.safetensors").unlink()
        begin_epoch(step, seed, epoch)

    monkeypatch.setattr(TrainStep, "begin_epoch", remove_weights_and_begin_epoch)
    assert train_in_process(request).test_score > 0.2
