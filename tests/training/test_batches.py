"""Sampling and loading of training batches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench import Recipe
from bench.recipes.resolution import scale_recipe_to_dataset
from bench.training.step import BatchLoader
from steps import CPU, FP32, make_random_images


def make_loader(recipe):
    return BatchLoader(make_random_images(32), np.arange(32), torch.zeros(32), recipe, FP32, CPU)


@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from([1, 3]), st.integers(0, 3), st.booleans(), st.booleans())
def test_batch_applies_per_image_crop_and_flip(height, width, channels, shift, flip, is_in_memory):
    images = make_random_images(12, height, width, channels)
    train_indices = np.array([7, 1, 4, 9, 0, 11])
    recipe = Recipe(batch_size=3, shift=shift, flip=flip)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bench.training.step.get_free_memory", lambda _: 10**9 * is_in_memory)
        loader = BatchLoader(images, train_indices, torch.from_numpy(train_indices), recipe, FP32, CPU)
    assert loader.is_in_memory == is_in_memory
    batch_indices = loader.sample_epoch_indices(0, 0)[0]
    padding = (loader.padding, loader.padding)
    batch, targets = loader.load_batch(batch_indices)
    for image, target, (index, is_flipped, top, left) in zip(batch, targets, batch_indices.tolist(), strict=True):
        padded = np.pad(images[train_indices[index]], (padding, padding, (0, 0)), "reflect")
        if is_flipped:
            padded = padded[:, ::-1]
        assert np.array_equal(image, padded[top : top + height, left : left + width])
        assert target == train_indices[index]


def test_consecutive_epochs_cover_both_orientations():
    loader = make_loader(Recipe(batch_size=8, flip=True))
    views = {
        (index, is_flipped)
        for epoch in (0, 1)
        for index, is_flipped, *_ in loader.sample_epoch_indices(0, epoch).flatten(0, 1).tolist()
    }
    assert len(views) == 64


def test_each_seed_and_epoch_has_distinct_permutation():
    loader = make_loader(Recipe(batch_size=8))
    orders = [loader.sample_epoch_indices(seed, epoch)[..., 0].flatten().tolist() for seed, epoch in np.ndindex(2, 2)]
    assert all(sorted(order) == list(range(32)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


@given(st.integers(2, 100_000))
def test_batch_size_is_between_two_and_sample_count(sample_count):
    recipe = scale_recipe_to_dataset(Recipe(batch_size=500, min_steps=32), sample_count)
    assert 2 <= recipe.batch_size <= sample_count
