"""Image augmentations: cutout, random affine transforms and color jitter."""

import pytest
import torch

from bench.training.step import apply_color_jitter, apply_cutout, apply_random_affine
from steps import make_random_images

IMAGE_SHAPES = [(16, 24, 3), (5, 1, 1)]
TRANSFORMS = [apply_random_affine, apply_color_jitter]


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def test_cutout_fills_one_rectangle_per_image():
    mask = apply_cutout(torch.zeros((200, 16, 24, 3), dtype=torch.uint8), 0.25) == 128
    heights = mask.any(3).any(2).sum(1)
    widths = mask.any(3).any(1).sum(1)
    # Up to half of each side of the rectangle can lie outside the image.
    assert (heights.min(), heights.max(), widths.min(), widths.max()) == (2, 4, 3, 6)
    assert torch.equal(mask.flatten(1).sum(1), 3 * heights * widths)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("shape", IMAGE_SHAPES)
def test_zero_magnitude_is_identity(transform, shape):
    images = torch.randint(256, (8, *shape), dtype=torch.uint8)
    torch.testing.assert_close(transform(images, 0.0), images.float(), atol=0.01, rtol=0)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("shape", IMAGE_SHAPES)
def test_transform_preserves_shape_and_pixel_range(transform, shape):
    images = torch.randint(256, (8, *shape), dtype=torch.uint8)
    augmented = transform(images, 0.4)
    assert augmented.shape == images.shape
    assert 0 <= augmented.min() <= augmented.max() <= 255


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform_parameters_are_sampled_per_image(transform):
    identical_images = torch.from_numpy(make_random_images(1, 16, 16)).repeat(8, 1, 1, 1)
    assert len(transform(identical_images, 0.2).unique(dim=0)) == 8


def test_affine_scale_range_matches_magnitude():
    horizontal_ramps = (4.0 * torch.arange(32)).expand(500, 32, 32)[..., None]
    center_rows = apply_random_affine(horizontal_ramps, 0.2)[:, 16, :, 0]
    scales = (center_rows[:, 24] - center_rows[:, 8]) / 64
    assert (scales.min(), scales.max()) == pytest.approx((0.8, 1.2), abs=0.02)


def test_jitter_brightness_range_matches_magnitude():
    augmented = apply_color_jitter(torch.full((500, 4, 4, 3), 100), 0.2)
    assert (augmented.min(), augmented.max()) == pytest.approx((80, 120), abs=1)
