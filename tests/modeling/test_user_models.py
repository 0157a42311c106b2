"""Importing, validating and training user-defined models without modification."""

import io
import os
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import bench
import example_models
from bench.cli.main import main
from bench.config.specs import ModelInstanceSpec
from bench.errors import ModelError
from bench.modeling.summary import compute_model_stats
from bench.registry import lookup
from trials import get_epoch_losses, make_trial_requests, train_in_process

pytestmark = pytest.mark.usefixtures("no_html_report")
CIFAR_SHAPE = (3, 32, 32)


def get_example_references(*names):
    return [f"{example_models.__file__}:{name}" for name in names]


def compute_stats(model, input_shape=(1, 8, 8)):
    return compute_model_stats(ModelInstanceSpec(lookup.resolve_model_spec(model), input_shape, 10))


def train_models(run_directory, models, epochs=1):
    requests = make_trial_requests(run_directory, models=models, dataset="digits", epochs=epochs)
    return [train_in_process(request) for request in requests]


def assert_losses_close(actual_record, expected_record):
    expected_losses = np.ravel(get_epoch_losses(expected_record))
    assert np.ravel(get_epoch_losses(actual_record)) == pytest.approx(expected_losses, rel=1e-4), actual_record.model


def test_wrong_output_shape_is_rejected():
    with pytest.raises(ModelError, match=r"shape \(2, 3\) for batch size 2; expected \(2, 10\)"):
        compute_stats(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 3)))


@pytest.fixture
def write_package(tmp_path, monkeypatch):
    """Yield a function that writes a package whose model reads `HIDDEN` through `import_statement`."""

    def write_files(import_statement, has_init_files=True, name="proj"):
        (tmp_path / name / "nets").mkdir(parents=True)
        for directory in (name, f"{name}/nets") if has_init_files else ():
            (tmp_path / directory / "__init__.py").touch()
        (tmp_path / name / "sizes.py").write_text("HIDDEN = 5")
        source = f"""
            from torch import nn
            {import_statement}

            class Net(nn.Sequential):
                def __init__(self, num_classes):
                    super().__init__(nn.Flatten(), nn.Linear(64, HIDDEN), nn.Linear(HIDDEN, num_classes))
        """
        (tmp_path / name / "nets" / "small.py").write_text(textwrap.dedent(source))
        return tmp_path / name

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield write_files
    for name in [name for name in sys.modules if name.partition(".")[0] in ("proj", "imported")]:
        del sys.modules[name]


@pytest.mark.parametrize("has_init_files", [True, False])
@pytest.mark.parametrize("import_statement", ["from ..sizes import HIDDEN", "from proj.sizes import HIDDEN"])
@pytest.mark.parametrize("reference", ["proj.nets.small:Net", "./proj/nets/small.py:Net"])
def test_package_model_tracks_imported_source(write_package, import_statement, has_init_files, reference):
    package_directory = write_package(import_statement, has_init_files)
    original_stats = compute_stats(reference)
    (package_directory / "sizes.py").write_text("HIDDEN = 10")
    edited_stats = compute_stats(reference)
    assert (original_stats.model, original_stats.params, edited_stats.params) == ("small.Net", 385, 760)
    assert original_stats.syntax != edited_stats.syntax


def test_local_package_may_shadow_installed_package(write_package):
    write_package("from ..sizes import HIDDEN", name="timm")
    assert compute_stats("./timm/nets/small.py:Net").params == 385


def test_already_imported_package_is_used_without_replacement(write_package, run, tmp_path, monkeypatch):
    write_package("from imported.sizes import HIDDEN", name="imported")
    monkeypatch.syspath_prepend(tmp_path)
    caller_package = __import__("imported.nets.small")
    result = run("imported.nets.small:Net", epochs=1)
    assert len(bench.load(result.folder).model().predict(np.zeros((2, 8, 8), np.uint8))) == 2
    assert sys.modules["imported"] is caller_package


@pytest.mark.integration
def test_installed_module_reference_is_resolved():
    assert compute_stats("torchvision.models:squeezenet1_1", CIFAR_SHAPE).params == 727_626


def test_missing_module_reference_is_rejected():
    with pytest.raises(bench.BadInputError, match=r"no module absent\.nets"):
        lookup.resolve_model_spec("absent.nets:Net")


@pytest.fixture(scope="module")
def instances(shared_run):
    """Return two nn.Module instances, the initial head weight of the first, and a run that trained both."""
    models = [nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)) for width in (99, 200)]
    initial_weight = models[0][3].weight.clone()
    return SimpleNamespace(models=models, initial_weight=initial_weight, run=shared_run(models, epochs=3))


def test_instances_of_same_class_get_unique_names(instances):
    assert instances.run.summary.model.tolist() == ["Sequential", "Sequential-2"]
    assert instances.run.model("Sequential-2").module[3].in_features == 200


def test_randomly_initialized_modules_train_from_scratch(instances):
    assert (instances.run.summary.test_score > 0.7).all()
    assert not instances.run.summary.pretrained.any()


def test_training_does_not_modify_instance(instances):
    assert torch.equal(instances.models[0][3].weight, instances.initial_weight)


def test_loading_instance_by_name_alone_is_rejected(instances):
    with pytest.raises(bench.BadInputError, match="Pass it again"):
        bench.load(instances.run.folder).model("Sequential")


def test_loading_instance_with_ambiguous_name_is_rejected(instances):
    with pytest.raises(bench.BadInputError, match="Select one with"):
        bench.load(instances.run.folder).model(instances.models[1])


def test_loading_instance_with_code_restores_trained_weights(instances):
    trained_model = bench.load(instances.run.folder).model("Sequential", code=instances.models[0])
    assert not torch.equal(trained_model.module[3].weight, instances.initial_weight)


@pytest.mark.integration
def test_output_format_does_not_change_losses(tmp_path, in_process_model_stats):
    output_variants = [
        *("AuxiliaryHead", "ReturnsDict", "ReturnsFeaturesFirst", "ReturnsObject", "ReturnsDataclass"),
        *("SqueezedFeatures", "SoftmaxInEvaluation", "FinalSigmoid"),
    ]
    reference_record, *variant_records = train_models(tmp_path, get_example_references("TwoLayers", *output_variants))
    for record in variant_records:
        assert_losses_close(record, reference_record)


@pytest.mark.integration
def test_final_softmax_does_not_change_metrics(tmp_path, in_process_model_stats):
    def build_logit_mlp(input_shape, outputs):
        return example_models.build_softmax_mlp(input_shape, outputs)[:-1]

    models = [*get_example_references("build_softmax_mlp"), build_logit_mlp]
    softmax_record, logit_record = train_models(tmp_path, models, epochs=2)
    assert softmax_record.test_score == logit_record.test_score
    assert softmax_record.val_loss == pytest.approx(logit_record.val_loss, rel=1e-3)


@pytest.mark.integration
def test_binary_classifier_may_return_single_probability(tmp_path, in_process_model_stats):
    inputs = np.random.default_rng(0).normal(size=(400, 3))

    def build_binary_classifier():
        return nn.Sequential(nn.Linear(3, 1), nn.Sigmoid(), nn.Flatten(0))

    request = make_trial_requests(tmp_path, models=build_binary_classifier, dataset=(inputs, inputs[:, 0] > 0))[0]
    assert train_in_process(request).test_score > 0.9


@pytest.mark.integration
@pytest.mark.parametrize("name", ["SmallResNet", "LearnedQuery"], ids=["rgb-input", "learned-query"])
def test_example_model_trains_on_digits(tmp_path, in_process_model_stats, name):
    (record,) = train_models(tmp_path, get_example_references(name), epochs=2)
    assert record.test_score > 0.3


@pytest.fixture(scope="module", params=["CallsByKeyword", "Pruned", "TrainReturnsNone"])
def nonstandard_model_run(request, shared_run):
    models = get_example_references(request.param)
    return shared_run(models, measure="size,speed,accuracy", modes="fp32", time_budget=0.01, epochs=3)


def test_nonstandard_model_runs_without_failures(nonstandard_model_run):
    assert not nonstandard_model_run.failures
    assert nonstandard_model_run.summary.test_score[0] > 0.7


def test_nonstandard_model_loads_in_eval_mode(nonstandard_model_run):
    assert not nonstandard_model_run.model().module.training


def test_frozen_model_fails_with_reason(run):
    frozen_model = example_models.TwoLayers((1, 8, 8), 10).requires_grad_(False)
    assert run(frozen_model).failures == [
        "TwoLayers: failed: none of its parameters requires a gradient; expected at least 1 with requires_grad=True"
    ]


def test_squeezing_model_predicts_single_image(run):
    assert (
        len(run(get_example_references("SqueezedFeatures"), epochs=1).model().predict(np.zeros((8, 8), np.uint8))) == 1
    )


parametrize_unregistered_models = pytest.mark.parametrize(
    "name,message",
    [
        ("UnregisteredList", "`extra_layers`, an unregistered list.*Use nn.ModuleList"),
        ("UnregisteredDict", "`extra_params`, an unregistered dict.*Use nn.ParameterDict"),
        ("NewLayerEachCall", "Create each layer in __init__"),
    ],
)


@parametrize_unregistered_models
def test_unregistered_weights_are_rejected(name, message):
    with pytest.raises(ModelError, match=message):
        compute_stats(*get_example_references(name))


@parametrize_unregistered_models
def test_run_with_only_invalid_models_raises(run, name, message):
    with pytest.raises(bench.BadInputError, match=message):
        run(get_example_references(name))


@pytest.mark.parametrize(
    "name,expected_warning",
    [
        ("AlwaysOnDropout", "random in evaluation"),
        ("BatchMixing", "depends on the other samples"),
        pytest.param("LayerDrop", None, marks=pytest.mark.integration),
        ("InputRequiresGrad", None),
    ],
)
def test_nondeterministic_evaluation_is_reported(name, expected_warning):
    warnings = compute_stats(*get_example_references(name)).warnings
    assert [expected_warning in warning for warning in warnings] == ([True] if expected_warning else [])


@pytest.fixture(scope="module")
def unsaved_state_run(shared_run):
    return shared_run(get_example_references("UnsavedProjection", "UnsavedSchedule", "AlwaysOnDropout"), epochs=1)


def test_unsaved_state_is_reported_in_status(unsaved_state_run):
    projection_status, schedule_status, valid_status = unsaved_state_run.summary.status
    assert "lack `projection`" in projection_status
    assert "loaded into a fresh model, returns different outputs" in schedule_status
    assert valid_status == "ok"


def test_model_with_unsaved_state_has_no_score(unsaved_state_run):
    assert unsaved_state_run.summary.test_score.isna().tolist() == [True, True, False]


def test_model_with_unsaved_state_has_no_checkpoint(unsaved_state_run):
    checkpoint_names = [path.name for path in (unsaved_state_run.folder / "checkpoints").iterdir()]
    assert checkpoint_names == ["example_models.AlwaysOnDropout-seed0.safetensors"]


@pytest.fixture(scope="module")
def partial_failure(tmp_path_factory):
    """Return the exit status, output and run of a CLI command in which four of five models fail."""
    directory = tmp_path_factory.mktemp("partial_failure")
    (directory / "import_error.py").write_text("x = 1\nimport not_installed")
    (directory / "build_error.py").write_text("def build(input_shape, outputs):\n    return 1 / 0")
    models = [f"{directory}/import_error.py", f"{directory}/build_error.py"]
    models += [*get_example_references("UnregisteredList", "RaisesLater"), "linear"]
    options = ["--dataset=digits", "--measure=accuracy", "--epochs=2", f"--out={directory / 'run'}"]
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["bench", "run", "--models", ",".join(models), *options]),
        redirect_stdout(output),
        redirect_stderr(output),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    run = bench.load(directory / "run")
    return SimpleNamespace(exit_status=exit_info.value.code, output=output.getvalue(), run=run)


@pytest.mark.integration
def test_failing_model_does_not_stop_other_models(partial_failure):
    assert partial_failure.exit_status == 1
    assert partial_failure.run.summary.test_score.notna().tolist() == [False] * 4 + [True]


@pytest.mark.integration
def test_tracebacks_appear_in_output_and_report(partial_failure):
    html = partial_failure.run.report.read_text()
    for line in ('import_error.py", line 2', 'build_error.py", line 2, in build', 'raise KeyError("injected")'):
        assert line in partial_failure.output
        assert line.replace('"', "&#34;") in html


@pytest.mark.integration
def test_failure_status_is_single_line(partial_failure):
    assert "\n" not in "".join(partial_failure.run.summary.status)


SIDE_EFFECT_MODEL_SOURCE = """
import os, torch
from torch import nn

torch.set_num_threads(3)
torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("medium")
torch.use_deterministic_algorithms(True)
torch.manual_seed(5)
os.environ["SET_BY_MODEL"] = "yes"

def build(input_shape, outputs):
    torch.autograd.set_detect_anomaly(True)
    torch.set_num_threads(3)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))
"""


def get_global_state():
    return {
        "anomaly_detection": torch.is_anomaly_enabled(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "environment_variable": os.environ.get("SET_BY_MODEL"),
        "thread_count": torch.get_num_threads(),
        "default_dtype": torch.get_default_dtype(),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "rng_state": torch.get_rng_state().tolist(),
    }


def test_model_side_effects_are_isolated(run, tmp_path, model_file):
    (tmp_path / "side_effects.py").write_text(SIDE_EFFECT_MODEL_SOURCE)
    state_assertion = (
        "assert torch.get_num_threads() == 1 and not torch.is_anomaly_enabled() and 'SET_BY_MODEL' not in os.environ"
    )
    initial_state = get_global_state()
    result = run([f"{tmp_path}/side_effects.py", model_file("state_check", state_assertion)], threads=1, epochs=1)
    result.model("side_effects").predict(np.zeros((8, 8), np.uint8))
    assert not result.failures
    assert get_global_state() == initial_state
    assert result.summary.hardware.str.endswith("1 thread").all()


class Stateful(example_models.TwoLayers):
    hidden_state = 0.0

    def forward(self, images):
        self.hidden_state = 0.5 * self.hidden_state + super().forward(images)
        return self.hidden_state


class FixedBatch(example_models.TwoLayers):
    def forward(self, images):
        return super().forward(images.reshape(50, 64))


class TwoHeads(example_models.TwoLayers):
    def forward(self, images):
        return self.extract_features(images)[:, :10], super().forward(images)


class NeedsLabels(example_models.TwoLayers):
    def forward(self, images, labels):
        return super().forward(images)


@pytest.mark.parametrize(
    "model,message",
    [
        (Stateful, "stores a tensor in `hidden_state` and fails on a later call"),
        (FixedBatch, "batch of 50, but not on one of 2. It must accept any batch size"),
        (TwoHeads, "Return a dict with the key `logits`"),
        (NeedsLabels, "requires `labels` in `forward`"),
        (lambda: nn.Sequential(nn.Embedding(9, 10), nn.Flatten()), "takes integer indices"),
        (example_models.FixedSize, "Pass --image-size 32"),
        (lambda outputs: nn.Linear(784, outputs), "Pass --image-size 28"),
    ],
)
def test_forward_failure_reports_cause(model, message):
    with pytest.raises(ModelError, match=message):
        compute_stats(model)


@pytest.mark.integration
def test_leading_auxiliary_output_is_ignored(tmp_path, in_process_model_stats):
    class AuxiliaryFirst(example_models.TwoLayers):
        def forward(self, images):
            hidden = self.extract_features(images)
            return (hidden[:, :10], self.head(hidden)) if self.training else self.head(hidden)

    reference_record, auxiliary_record = train_models(tmp_path, [example_models.TwoLayers, AuxiliaryFirst])
    assert_losses_close(auxiliary_record, reference_record)
