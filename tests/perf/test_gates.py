"""Each gate times this tree interleaved with the commit BASE. docs/guides/gates.md says when to move BASE."""

import shutil
from pathlib import Path

import pytest

from bench.config.specs import ModelInstanceSpec
from bench.device import CPU, get_amp_dtype
from bench.modeling.summary import compute_model_stats
from bench.registry import lookup
from gated_workloads import PIXELS, SHAPE
from jobs import create_workload

BASE = {"base": "c0731ea148816d9ad296602a823b0c6d80bbba4f", "device": "cpu"}
STORED_RUN = Path(__file__).parents[1] / "fixtures" / "released" / "images"
needs_amp = pytest.mark.skipif(not get_amp_dtype(CPU), reason="needs native bfloat16")
needs_compiler = pytest.mark.skipif(not any(map(shutil.which, ("g++", "clang++"))), reason="needs a C++ compiler")


@pytest.mark.parametrize(
    "name,phase,mode",
    [
        ("mlp", "train", "fp32"),
        ("mlp", "inference", "fp32"),
        ("cnn", "train", "fp32"),
        ("cnn", "inference", "fp32"),
        ("cnn", "train", "winograd"),
        pytest.param("cnn", "train", "amp", marks=needs_amp),
        pytest.param("mlp", "train", "amp+compile" if get_amp_dtype(CPU) else "compile", marks=needs_compiler),
    ],
)
def test_step(gate, name, phase, mode):
    gate.job(create_workload, "create_step", name, phase, mode, **BASE)


@pytest.mark.parametrize("epoch", [0, 9])
def test_whitened_mlp_step(gate, epoch):
    gate.job(create_workload, "create_whitened_mlp_step", epoch, **BASE)


def test_batch_pipeline(gate):
    gate.job(create_workload, "create_batch_pipeline", **BASE)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, write_image_directories):
    labeled_images = [(str(number % 5), image) for number, image in enumerate(PIXELS[:500])]
    return write_image_directories(tmp_path_factory.mktemp("data") / "images", labeled_images)


def test_decoding(gate, image_directory):
    gate.job(create_workload, "create_decoding_job", image_directory, **BASE)


def test_cache_loading(gate, image_directory):
    gate.job(create_workload, "create_cache_loading_job", image_directory, **BASE)


def test_report_rendering(gate):
    gate.job(create_workload, "create_rendering_job", STORED_RUN, **BASE)


@pytest.mark.parametrize(
    "name,params",
    [("mlp", 3_722_852), ("cnn", 661_500), ("cnn-large", 9_296_668), ("resnet18", 11_220_132), ("mixer", 581_604)],
)
def test_parameter_counts(name, params):
    assert compute_model_stats(ModelInstanceSpec(lookup.resolve_model_spec(name), SHAPE, 100)).params == params


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_digits_accuracy_is_at_least_95_percent(shared_run, model):
    assert shared_run(model).summary.test_score[0] >= 0.95
