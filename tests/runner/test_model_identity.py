"""A model is identified by the values that it computes, not by its source code."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import bench
from bench import BadInputError
from bench.config.specs import ModelInstanceSpec
from bench.modeling.fingerprinting import find_model_change
from bench.registry import lookup
from bench.storage.checkpoints import Fingerprint, Observation
from bench.storage.serialization import from_dict
from shared_runs import copy_run

pytestmark = pytest.mark.usefixtures("no_html_report")
IMAGES = np.random.default_rng(0).integers(256, size=(3, 8, 8), dtype=np.uint8)
MODEL_SOURCE = """
import torch
from torch import nn
import bench

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.first = nn.Linear(64, 32)
        self.norm = nn.BatchNorm1d(32, momentum=0.1)
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(32, num_classes)
        nn.init.zeros_(self.head.weight)

    def forward(self, images):
        hidden = self.norm(self.first(images.flatten(1))).relu()
        return self.head(self.drop(hidden))

ENTRY = bench.ModelEntry("net", Net, recipes={"tuned": bench.Recipe(label_smoothing=0.1)})
"""
FINGERPRINT_SCRIPT = """
import json, sys
from bench.config.specs import ModelInstanceSpec
from bench.modeling.fingerprinting import compute_fingerprint
from bench.registry.lookup import load_model_entry, resolve_model_spec
from bench.storage.serialization import to_dict

specs = map(resolve_model_spec, sys.argv[1:])
fingerprints = [compute_fingerprint(load_model_entry(spec), ModelInstanceSpec(spec, (3, 32, 32), 10)) for spec in specs]
print(json.dumps([to_dict(fingerprint) for fingerprint in fingerprints]))
"""
COSMETIC_EDITS = {"self.first": "self.stem", "hidden": "features", "label_smoothing=0.1": "label_smoothing=0.3"}
for_each_activation = pytest.mark.parametrize("activation", [".tanh()", ".clamp(0, 1.5)", ".relu() * 1.05"])
# Each entry is the old source, the new source and the expected description of the change.
TRAINING_ONLY_EDITS = [
    ("Dropout(0.2)", "Dropout(0.25)", "outputs in training mode"),
    ("momentum=0.1", "momentum=0.2", "updates of its buffers"),
    ("self.drop(hidden)", "self.drop(hidden.detach())", "gradients"),
    ("init.zeros_", "init.normal_", "initial weights"),
    ("Linear(64, 32)", "Linear(64, 32).requires_grad_(False)", "which of them are trainable"),
]


def write_model(path, replacements):
    """Write MODEL_SOURCE to `path`, with each key of `replacements` replaced by its value."""
    source = MODEL_SOURCE
    for old, new in replacements.items():
        assert old in source
        source = source.replace(old, new)
    path.write_text(source)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return tmp_path_factory.mktemp("model") / "net.py"


@pytest.fixture(scope="module")
def original_run(shared_run, model_path):
    write_model(model_path, {})
    return shared_run(f"{model_path}:Net", epochs=1)


@pytest.fixture(scope="module")
def original_predictions(original_run, model_path):
    write_model(model_path, {})
    return bench.predict(original_run.folder, IMAGES)


@pytest.fixture
def add_seed(run, original_run, model_path, tmp_path):
    """Return a function that resumes a copy of `original_run` with a second seed."""
    return lambda: run(f"{model_path}:Net", epochs=1, seeds="0,1", out=copy_run(original_run, tmp_path).folder)


def test_predict_accepts_renames_and_recipe_edits(original_run, original_predictions, model_path):
    write_model(model_path, COSMETIC_EDITS)
    assert bench.predict(original_run.folder, IMAGES).equals(original_predictions)


def test_resume_accepts_renames_and_recipe_edits(original_run, add_seed, model_path):
    write_model(model_path, COSMETIC_EDITS)
    old_trial, new_trial = add_seed().results.trials.values()
    assert old_trial == original_run.results.trials[old_trial.name]
    assert new_trial.recipe == old_trial.recipe
    assert new_trial.status.ok


def test_renamed_class_matches_stored_model(original_run, model_path):
    write_model(model_path, COSMETIC_EDITS | {"Net": "Renamed"})
    assert bench.load(original_run.folder).model(f"{model_path}:Renamed").name == "net.Net"


@for_each_activation
def test_predict_rejects_changed_activation(original_run, model_path, activation):
    write_model(model_path, {".relu()": activation})
    for model in (None, f"{model_path}:Net"):
        with pytest.raises(BadInputError, match="has changed since the run: its outputs on a fixed input differ"):
            bench.predict(original_run.folder, IMAGES, model)


@for_each_activation
def test_resume_rejects_changed_activation(add_seed, model_path, activation):
    write_model(model_path, {".relu()": activation})
    with pytest.raises(BadInputError, match=r"code of net\.Net has changed"):
        add_seed()


@pytest.mark.parametrize("old,new", [(old, new) for old, new, _ in TRAINING_ONLY_EDITS])
def test_predict_accepts_training_only_change(original_run, original_predictions, model_path, old, new):
    write_model(model_path, {old: new})
    assert bench.predict(original_run.folder, IMAGES).equals(original_predictions)


@pytest.mark.parametrize("old,new,message", TRAINING_ONLY_EDITS)
def test_resume_rejects_training_only_change(add_seed, model_path, old, new, message):
    write_model(model_path, {old: new})
    with pytest.raises(BadInputError, match=message):
        add_seed()


@pytest.mark.parametrize("noise", ["torch.randn_like(hidden)", "__import__('random').SystemRandom().random() * 1e-4"])
def test_stochastic_model_is_not_reported_as_changed(run, model_path, noise):
    write_model(model_path, {"self.drop(hidden)": f"self.drop(hidden + 0.1 * {noise})"})
    run_directory = run(f"{model_path}:Net", epochs=1).folder
    assert len(bench.predict(run_directory, IMAGES)) == 3
    assert not run(f"{model_path}:Net", epochs=1, seeds="0,1", out=run_directory).failures


@pytest.mark.parametrize("generator,is_inconsistent", [("aarch64", False), ("x86", True), ("", True)])
def test_random_outputs_are_not_compared_across_generators(generator, is_inconsistent):
    stored = Observation([1.0, 2.0], 0.001, "x86")
    assert stored.is_inconsistent_with(Observation([2.0, 1.0], generator=generator)) == is_inconsistent


def test_changed_registry_model_is_rejected(run, edit_registry_model):
    run_directory = run("mlp-256", epochs=1).folder
    edit_registry_model("mlp-256", 'activation: str = "relu"', 'activation: str = "gelu"')
    with pytest.raises(BadInputError, match="mlp-256 has changed since the run"):
        bench.predict(run_directory, IMAGES)


def test_changed_timm_model_is_rejected(run, monkeypatch):
    run_directory = run("timm:test_resnet", epochs=1).folder
    assert len(bench.predict(run_directory, IMAGES)) == 3
    monkeypatch.setattr("torch.nn.ReLU.forward", lambda layer, inputs: inputs.tanh())
    with pytest.raises(BadInputError, match="timm:test_resnet has changed since the run"):
        bench.predict(run_directory, IMAGES)


@pytest.mark.integration
def test_fingerprint_is_stable_across_cpu_kernels():
    names = ["mlp", "cnn", "timm:test_efficientnet", "timm:test_vit"]
    kernel_variables = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
    command = [sys.executable, "-c", FINGERPRINT_SCRIPT, *names]
    output = subprocess.check_output(command, env=os.environ | kernel_variables)
    for name, serialized_fingerprint in zip(names, json.loads(output), strict=True):
        spec = lookup.resolve_model_spec(name)
        fingerprint = from_dict(Fingerprint, serialized_fingerprint)
        change = find_model_change(lookup.load_model_entry(spec), ModelInstanceSpec(spec, (), 0), fingerprint)
        assert change is None, name


def test_timings_are_repeated_only_after_source_edit(run, model_path, few_replicates, tmp_path):
    def time_model():
        options = {"measure": "speed", "modes": "fp32", "phases": "inference", "time_budget": 0.01}
        return run(f"{model_path}:Net", out=tmp_path / "run", **options).results.cases

    write_model(model_path, {})
    original_benchmarks = time_model()
    assert time_model() == original_benchmarks
    write_model(model_path, {"images.flatten(1)": "images.flatten(1).clone()"})
    repeated_benchmarks = time_model()
    assert repeated_benchmarks.keys() == original_benchmarks.keys()
    assert repeated_benchmarks != original_benchmarks


def test_models_with_colliding_file_names_have_separate_trials(run, model_file):
    models = [model_file("net (1)"), model_file("net [1]", "x = -x")]
    run_directory = run(models[0], epochs=1).folder
    run(models[1], epochs=1, out=run_directory)
    result = run(models[::-1], epochs=1, out=run_directory)
    assert sorted(result.summary.model) == ["net (1)", "net [1]"]
    assert all(len(result.model(name).predict(IMAGES)) == 3 for name in result.summary.model)
