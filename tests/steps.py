"""Factories for small training steps and workloads in tests."""

from dataclasses import replace

import numpy as np
import torch

from bench import Recipe
from bench.config.modes import MODES
from bench.config.specs import BenchmarkSpec, ModelInstanceSpec, ModelSpec, Phase
from bench.modeling.optimization import move_to_device
from bench.modeling.preprocessing import ImageNormalizer, fit_preprocessor
from bench.modeling.probing import inspect_weight_usage
from bench.registry import lookup
from bench.storage.checkpoints import PixelScaling
from bench.tasks import CLASSIFICATION
from bench.timing.workloads import make_model_workload
from bench.training.step import BatchLoader, TrainStep

CPU = torch.device("cpu")
FP32 = MODES["fp32"]
INPUT_SHAPE = (3, 8, 8)


def make_random_images(count=32, height=8, width=8, channels=3):
    return np.random.default_rng(0).integers(256, size=(count, height, width, channels), dtype=np.uint8)


def make_standardizer():
    return ImageNormalizer(PixelScaling([0.5] * 3, [0.25] * 3))


def make_test_workload(model, input_shape, num_outputs, phase, mode="fp32", batch_size=8, device=CPU, recipe=None):
    instance_spec = ModelInstanceSpec(ModelSpec("any", ""), input_shape, num_outputs)
    spec = BenchmarkSpec(instance_spec, CLASSIFICATION, recipe or Recipe(), Phase(phase), MODES[mode], batch_size)
    return make_model_workload(model, spec, device)


def make_step(name="cnn", mode="fp32", device=CPU, model=None, **recipe_overrides):
    """Return a training step with the recipe of registry model `name`, for `model` or a width-8 build of `name`."""
    torch.manual_seed(0)
    entry = lookup.get_model_registry()[name]
    preprocessor = make_standardizer()
    mode = MODES[mode]
    recipe = replace(entry.recipes["tuned"], **{"batch_size": 8, "epochs": 4} | recipe_overrides)
    model = entry.build(INPUT_SHAPE, 4, width=8) if model is None else model
    usage = inspect_weight_usage(model, INPUT_SHAPE)
    move_to_device(model, preprocessor, INPUT_SHAPE, mode, device)
    loader = BatchLoader(make_random_images(), np.arange(32), torch.arange(32) % 4, recipe, mode, device)
    step = TrainStep(model, preprocessor, loader, CLASSIFICATION, recipe, mode, usage)
    step.begin_epoch(0, 0)
    return step


def make_whitened_step(pixels, epoch):
    """Return the reference MLP's training step on `pixels` at `epoch` of its default recipe."""
    entry = lookup.get_model_registry()["mlp"]
    model = entry.build((3, 32, 32), 100)
    recipe = replace(entry.recipes["tuned"], lr=1e-6, muon_lr=1e-6)
    usage = inspect_weight_usage(model, (3, 32, 32))
    preprocessor = fit_preprocessor(entry, model[1], recipe, torch.from_numpy(pixels))
    preprocessor.guard_weight()
    loader = BatchLoader(pixels, np.arange(len(pixels)), torch.arange(len(pixels)) % 100, recipe, FP32, CPU)
    step = TrainStep(model, preprocessor, loader, CLASSIFICATION, recipe, FP32, usage)
    step.begin_epoch(0, epoch)
    return step
