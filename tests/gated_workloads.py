"""Factories of the callables that tests/perf times.

Each side of a gate imports its own commit's copy of this module, so internal modules can move freely. Keep the names
and parameters of the factories stable. Imports are local, because every process of a gate imports this module.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

CPU = torch.device("cpu")
SHAPE = (3, 32, 32)
PIXELS = np.random.default_rng(0).integers(256, size=(1000, 32, 32, 3), dtype=np.uint8)


def create_step(name, phase, mode):
    from bench.registry import lookup
    from steps import make_test_workload

    entry = lookup.get_model_registry()[name]
    model = entry.build(SHAPE, 100)
    return make_test_workload(model, SHAPE, 100, phase, mode, batch_size=128, recipe=entry.recipes["tuned"]).call


def create_whitened_mlp_step(epoch):
    from steps import make_whitened_step

    return make_whitened_step(PIXELS, epoch)


def create_batch_pipeline():
    from bench import Recipe
    from bench.config.modes import FP32
    from bench.training.step import BatchLoader

    batches = BatchLoader(PIXELS, np.arange(1000), torch.zeros(1000), Recipe(flip=True, shift=2), FP32, CPU)
    batch_parameters = batches.sample_epoch_indices(0, 0)[0]
    return lambda: batches.load_batch(batch_parameters)


def create_decoding_job(directory):
    from bench import Images
    from bench.data.images.writing import store_images
    from bench.storage.data_info import DataInfo, DatasetType
    from bench.tasks import CLASSIFICATION

    paths = sorted(directory.rglob("*.png"))
    images = Images(paths, np.arange(len(paths)) % 2, ["train"] * len(paths), ["a", "b"])
    out = Path(tempfile.mkdtemp(dir=directory.parent))
    return lambda: store_images(out, images, (32, 32), DataInfo("", DatasetType.IMAGES, CLASSIFICATION, [], 0))


def create_cache_loading_job(directory):
    from bench.config.options import Options
    from bench.data.loading import load_dataset

    options = Options(dataset=str(directory))
    return lambda: load_dataset(options, print).info


def create_rendering_job(run_directory):
    import bench
    from bench.reporting.page import render_page

    run = bench.load(run_directory)
    return lambda: render_page([run])
