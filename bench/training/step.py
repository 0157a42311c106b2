"""The training step and its batches, which are sampled and augmented as whole tensors. Timing uses the same step."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.config.modes import Mode
from bench.config.recipe import Recipe
from bench.device import CPU, create_autocast_context, get_free_memory, resolve_mode_dtype, uses_fast_kernels
from bench.modeling.optimization import make_forward_fn
from bench.modeling.preprocessing import Preprocessor
from bench.modeling.probing import EMPTY_WEIGHT_USAGE, WeightUsage
from bench.tasks import Task
from bench.training.optimizers import OptimizerGroup, compute_lr_schedule

_CUTOUT_FILL_VALUE = 128

_MAX_MEMORY_FRACTION = 0.4  # Maximum fraction of the device's free memory for the training data.
_LOAD_CHUNK_SIZE = 2000

_RESOLUTION_RAMP_FRACTION = 0.7  # Fraction of the epochs over which images grow to full resolution.


def augment_images(images: Tensor, recipe: Recipe) -> Tensor:
    """Apply the augmentations that `recipe` enables. May modify `images` in place."""
    if recipe.warp:
        images = apply_random_affine(images, recipe.warp)
    if recipe.jitter:
        images = apply_color_jitter(images, recipe.jitter)
    if recipe.cutout:
        images = apply_cutout(images, recipe.cutout)
    return images


def apply_random_affine(images: Tensor, magnitude: float) -> Tensor:
    """Scale, shear and rotate each image about its center.

    Each entry of the linear part of the affine matrix is perturbed by up to `magnitude`.
    """
    batch_size = len(images)
    matrices = torch.eye(2, 3, device=images.device).repeat(batch_size, 1, 1)
    matrices[:, :, :2] += magnitude * _sample_signed_uniform(batch_size, 2, 2, device=images.device)
    nchw_images = images.permute(0, 3, 1, 2).float()
    grid = functional.affine_grid(matrices, list(nchw_images.shape), align_corners=False)
    # Bilinear sampling would leave the training images more blurred than the test images.
    warped = functional.grid_sample(nchw_images, grid, "bicubic", padding_mode="reflection", align_corners=False)
    return warped.permute(0, 2, 3, 1).contiguous().clamp_(0, 255)


def apply_color_jitter(images: Tensor, magnitude: float) -> Tensor:
    """Scale each image's brightness and contrast by random factors in [1 - `magnitude`, 1 + `magnitude`]."""
    pixels = images.flatten(1).float()
    brightness, contrast = 1 + magnitude * _sample_signed_uniform(2, len(images), 1, device=images.device)
    mean = pixels.mean(1, keepdim=True)
    jittered = brightness * (mean + contrast * (pixels - mean))
    return jittered.clamp_(0, 255).view(images.shape)


def _sample_signed_uniform(*shape: int, device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(-1, 1)


def apply_cutout(images: Tensor, side_fraction: float) -> Tensor:
    """Fill a randomly centered rectangle of each image with gray, in place.

    Each side of the rectangle is `side_fraction` of the corresponding image side.
    """
    batch_size, height, width, channels = images.shape

    def sample_axis_mask(axis_length: int) -> Tensor:
        pixel_centers = torch.arange(axis_length, device=images.device) + 0.5
        patch_centers = axis_length * torch.rand(batch_size, 1, device=images.device)
        return (pixel_centers - patch_centers).abs() < side_fraction * axis_length / 2

    row_mask = sample_axis_mask(height)
    column_mask = sample_axis_mask(width)
    # Merge the width and channel dimensions so that the kernel vectorizes.
    mask = row_mask[:, :, None] & column_mask[:, :, None].expand(-1, -1, channels).flatten(1)[:, None]
    return images.flatten(2).masked_fill_(mask, _CUTOUT_FILL_VALUE).view(images.shape)


class ImageBatchSource:
    """Padded images, stored so that each crop or flip is a strided window and a batch needs a single gather."""

    def __init__(
        self, inputs: np.ndarray, indices: np.ndarray, padding: int, view_count: int, device: torch.device
    ) -> None:
        """Load `inputs[indices]` onto `device`. With `view_count=2`, also store each image's horizontal flip."""
        _, height, width, channels = inputs.shape
        self.image_shape = (height, width, channels)
        padded_shape = (len(indices), view_count, height + 2 * padding, width + 2 * padding, channels)
        padded = torch.empty(padded_shape, dtype=torch.uint8, device=device)
        for start in range(0, len(indices), _LOAD_CHUNK_SIZE):
            chunk = slice(start, start + _LOAD_CHUNK_SIZE)
            images = torch.from_numpy(inputs[indices[chunk]]).to(device).permute(0, 3, 1, 2)
            images = functional.pad(images, (padding,) * 4, "reflect").permute(0, 2, 3, 1)
            padded[chunk, 0] = images
            if view_count == 2:
                padded[chunk, 1] = images.flip(2)
        self.strides = torch.tensor(padded.stride()[:4], device=device)
        row_stride = padded.stride(2)
        extent = (height - 1) * row_stride + width * channels
        window_count = padded.numel() - extent + 1
        self.windows = padded.as_strided((window_count, height, width * channels), (1, row_stride, 1))

    def gather_samples(self, batch_indices: Tensor) -> Tensor:
        """Return one image for each row of `batch_indices`: (image index, flip flag, top offset, left offset)."""
        return self.windows.index_select(0, (batch_indices * self.strides).sum(1)).view(-1, *self.image_shape)


class TabularBatchSource:
    """The encoded rows of a tabular dataset."""

    def __init__(self, inputs: np.ndarray, indices: np.ndarray, device: torch.device) -> None:
        self.values = torch.from_numpy(inputs[indices]).to(device)

    def gather_samples(self, batch_indices: Tensor) -> Tensor:
        return self.values.index_select(0, batch_indices[:, 0])


class BatchLoader:
    """Training batches, from memory if the data fits and otherwise streamed from the memory-mapped cache."""

    def __init__(
        self,
        inputs: np.ndarray,
        train_indices: np.ndarray,
        targets: Tensor,
        recipe: Recipe,
        mode: Mode,
        device: torch.device,
    ) -> None:
        self.inputs = inputs
        self.train_indices = train_indices
        self.recipe = recipe
        self.device = device
        # The device that stores the training data and gathers the batches.
        self.storage_device = device if uses_fast_kernels(mode, device) else CPU
        self.targets = targets.to(self.storage_device)
        self.has_images = inputs.ndim == 4
        self.padding = min(recipe.shift, inputs.shape[1] - 1, inputs.shape[2] - 1) if self.has_images else 0
        self.view_count = 2 if self.has_images and recipe.flip else 1
        # Drop the last partial batch: it would trigger recompilation, and BatchNorm fails on a single sample. Shuffling
        # drops different samples in each epoch.
        self.steps_per_epoch = len(train_indices) // recipe.batch_size
        size_factor = self.view_count * (1 + 2 * self.padding / inputs.shape[1]) ** 2
        self.is_in_memory = len(train_indices) * inputs[
            0
        ].nbytes * size_factor < _MAX_MEMORY_FRACTION * get_free_memory(self.storage_device)
        self.cached_source = self._create_source(train_indices, self.storage_device) if self.is_in_memory else None

    def _create_source(self, indices: np.ndarray, device: torch.device) -> ImageBatchSource | TabularBatchSource:
        if self.has_images:
            return ImageBatchSource(self.inputs, indices, self.padding, self.view_count, device)
        return TabularBatchSource(self.inputs, indices, device)

    def sample_epoch_indices(self, seed: int, epoch: int) -> Tensor:
        """Return the sample indices, flip flags and crop offsets of an epoch, with shape (steps, batch size, 4).

        The result depends only on `seed` and `epoch`.
        """
        rng = np.random.default_rng([seed, epoch])
        sample_count = self.steps_per_epoch * self.recipe.batch_size
        permutation = rng.permutation(len(self.train_indices))[:sample_count]
        # As in airbench, alternating flips outperform random flips: two consecutive epochs cover both orientations.
        flip_flags = (permutation + epoch) % self.view_count
        top, left = rng.integers(2 * self.padding + 1, size=(2, sample_count))
        return torch.from_numpy(np.stack([permutation, flip_flags, top, left], 1)).view(self.steps_per_epoch, -1, 4)

    def load_batch(self, batch_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the augmented samples and their targets, on the model's device."""
        samples = self.gather_samples(batch_indices)
        targets = self.targets.index_select(0, batch_indices[:, 0])
        if self.has_images:
            samples = augment_images(samples, self.recipe)
        return samples.to(self.device), targets.to(self.device)

    def gather_samples(self, batch_indices: Tensor) -> Tensor:
        return (
            self.cached_source.gather_samples(batch_indices)
            if self.cached_source
            else self.stream_samples(batch_indices, self.storage_device)
        )

    def stream_samples(self, batch_indices: Tensor, device: torch.device) -> Tensor:
        source = self._create_source(self.train_indices[batch_indices[:, 0].cpu().numpy()], device)
        local_indices = batch_indices.clone()
        local_indices[:, 0] = torch.arange(len(batch_indices), device=device)
        return source.gather_samples(local_indices)


class TrainStep:
    """One training step: gather, augment, forward, backward and update.

    All per-step data is stored in tensors with static addresses, indexed by a counter on the same device. If the data
    is on the GPU, a call therefore needs no host input, and a CUDA graph can replay it.
    """

    def __init__(
        self,
        model: nn.Module,
        preprocessor: Preprocessor,
        loader: BatchLoader,
        task: Task,
        recipe: Recipe,
        mode: Mode,
        usage: WeightUsage = EMPTY_WEIGHT_USAGE,
    ) -> None:
        self.model = model
        self.preprocessor = preprocessor
        self.loader = loader
        self.task = task
        self.recipe = recipe
        self.mode = mode
        self.device = loader.device
        self.dtype = resolve_mode_dtype(mode, loader.device)
        self.resolution = 1.0
        self.forward = make_forward_fn(model, mode)
        self.epoch_indices = torch.zeros(
            (loader.steps_per_epoch, recipe.batch_size, 4), dtype=torch.int64, device=loader.storage_device
        )
        self.lr_schedule = torch.zeros((loader.steps_per_epoch, 2), device=loader.storage_device)
        self.step_index = torch.zeros(1, dtype=torch.int64, device=loader.storage_device)
        self.loss_sum = torch.zeros((), device=self.device)
        self.optimizers = OptimizerGroup(model.parameters(), recipe, mode, self.device, usage)

    def begin_epoch(self, seed: int, epoch: int) -> None:
        self.epoch_indices.copy_(self.loader.sample_epoch_indices(seed, epoch))
        self.lr_schedule.copy_(compute_lr_schedule(self.recipe, self.loader.steps_per_epoch, epoch))
        self.step_index.zero_()
        self.loss_sum.zero_()
        self.model.train()
        self.preprocessor.begin_epoch(epoch)
        self.resolution = compute_epoch_resolution(self.recipe, epoch)

    def get_batch_indices(self) -> Tensor:
        return self.epoch_indices.index_select(0, self.step_index)[0]

    def __call__(self) -> None:
        batch, targets = self.loader.load_batch(self.get_batch_indices())
        with create_autocast_context(self.device, self.dtype):
            outputs = self.forward(self.preprocessor(batch, self.resolution))
        loss = self.task.compute_loss(outputs, targets, self.recipe.label_smoothing)
        self.optimizers.scaler.scale(loss).backward()
        self.optimizers.step(self.lr_schedule.index_select(0, self.step_index)[0])
        self.loss_sum.add_(loss.detach())
        self.step_index.add_(1).remainder_(self.loader.steps_per_epoch)

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return every tensor that a step modifies, by name. The tensors are references, not copies."""
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        return tensors | self.optimizers.get_state_tensors() | {"position": self.step_index, "loss_sum": self.loss_sum}

    def clone_state(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.get_state_tensors().items()}

    def restore_state(self, saved_state: dict[str, Tensor]) -> None:
        """Copy `saved_state` into the existing tensors, whose addresses a CUDA graph may have captured."""
        state = self.get_state_tensors()
        for name, tensor in saved_state.items():
            state[name].copy_(tensor)


def compute_epoch_resolution(recipe: Recipe, epoch: int) -> float:
    """Return the image resolution for `epoch`, as a fraction of the full size.

    Early epochs learn equally well from smaller images. The last epoch always uses the full size, as evaluation does.
    """
    if epoch == recipe.epochs - 1:
        return 1.0
    ramp_progress = min(epoch / (_RESOLUTION_RAMP_FRACTION * recipe.epochs), 1.0)
    resolution = recipe.first_resolution + (1 - recipe.first_resolution) * ramp_progress
    # Round to multiples of 0.25, because each new size must be checked, and compiled or captured, again.
    return max(round(4 * resolution), 1) / 4
