"""Model fingerprints based on computed values. Every pass is seeded and runs on the CPU in float32."""

import math
import platform
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor, nn

from bench.config.specs import ModelInstanceSpec, compute_digest
from bench.device import CPU
from bench.modeling.building import build_model
from bench.modeling.layers import use_fast_dropout
from bench.modeling.preprocessing import ImageNormalizer, Preprocessor
from bench.modeling.state import call_and_detect_randomness, fill_zero_weights, use_probe_mode, use_seed
from bench.registry.entries import ModelEntry
from bench.storage.checkpoints import Fingerprint, FingerprintComponent, Observation

# Relative standard deviation of the input noise in a model's second pass. It exceeds the rounding differences between
# CPUs, so the distance from the noiseless pass estimates the effect of rounding and of unseeded randomness.
_INPUT_NOISE = 1e-5
_MIN_TOLERANCE = 1e-3
# Minimum relative tolerance for gradients. It exceeds `_MIN_TOLERANCE` because a gradient changes discontinuously when
# rounding changes the sign of a ReLU's input or the index that a max selects.
_MIN_GRADIENT_TOLERANCE = 1e-2
_NOISE_DISTANCE_FACTOR = 5
_CHECKPOINT_BATCH_SIZE, _FINGERPRINT_BATCH_SIZE = 8, 4
_MAX_BATCH_VALUES = (
    8 * 3 * 64 * 64
)  # Maximum element count of an input batch, except that the batch size is at least 2.
_MAX_CHECKPOINT_VALUES, _MAX_FINGERPRINT_VALUES = 1024, 32
_CHANGE_DESCRIPTIONS = {
    FingerprintComponent.INITIAL_WEIGHTS: "its initial weights differ",
    FingerprintComponent.EVALUATION_OUTPUTS: "its outputs on a fixed input differ",
    FingerprintComponent.TRAINING_OUTPUTS: "its outputs in training mode differ",
    FingerprintComponent.GRADIENTS: "its gradients differ",
    FingerprintComponent.STATE_UPDATES: "the updates of its buffers differ",
    FingerprintComponent.INITIALIZER_RESULTS: "the weights that its initializer sets differ",
}


def record_checkpoint_outputs(
    model: nn.Module, preprocessor: Preprocessor, input_shape: tuple[int, ...]
) -> Observation:
    """Return the outputs on a fixed input, with their tolerance, to be stored in a checkpoint."""
    noiseless, noisy = (_record_eval_outputs(model, preprocessor, input_shape, noise) for noise in (0.0, _INPUT_NOISE))
    return _add_tolerance(noiseless, noisy, FingerprintComponent.EVALUATION_OUTPUTS)


def find_output_change(
    model: nn.Module, preprocessor: Preprocessor, input_shape: tuple[int, ...], stored: Observation
) -> str | None:
    """Describe how the outputs of `model` differ from the `stored` outputs of its checkpoint, or return None."""
    return _describe_observation_change(
        FingerprintComponent.EVALUATION_OUTPUTS, stored, _record_eval_outputs(model, preprocessor, input_shape)
    )


def compute_fingerprint(entry: ModelEntry, spec: ModelInstanceSpec) -> Fingerprint:
    noiseless, noisy = (_record_untrained_model(entry, spec, noise) for noise in (0.0, _INPUT_NOISE))
    observations = {
        aspect: _add_tolerance(observation, noisy.observations[aspect], aspect)
        for aspect, observation in noiseless.observations.items()
    }
    return replace(noiseless, observations=observations)


def find_model_change(
    entry: ModelEntry, spec: ModelInstanceSpec, stored: Fingerprint, training: bool = True
) -> str | None:
    """Describe how the model of `entry` differs from the `stored` fingerprint, or return None.

    If `training` is False, only eval-mode behavior is compared.
    """
    model_spec = replace(spec.model, arguments=stored.arguments)
    configuration = {"input_shape": tuple(stored.input_shape), "numeric_input_indices": stored.number_inputs}
    spec = replace(spec, model=model_spec, num_outputs=stored.outputs, **configuration)  # type: ignore[arg-type]
    actual = _record_untrained_model(entry, spec, training=training)
    if training and actual.parameters != stored.parameters:
        return (
            "the shapes of its parameters differ, or which of them are trainable "
            f"(parameter digest {actual.parameters}, expected {stored.parameters})"
        )
    for aspect, observation in actual.observations.items():
        change = _describe_observation_change(aspect, stored.observations.get(aspect, Observation([])), observation)
        if (
            change
            and aspect is FingerprintComponent.INITIAL_WEIGHTS
            and not (training and actual.libraries == stored.libraries)
        ):
            # All other values depend on the initial weights, so only a checkpoint can detect a change.
            return None
        if change:
            return change
    return None


def _describe_observation_change(aspect: FingerprintComponent, stored: Observation, actual: Observation) -> str | None:
    if not stored.is_inconsistent_with(actual):
        return None
    return (
        f"{_CHANGE_DESCRIPTIONS[aspect]} by {stored.compute_relative_distance(actual):.1%} (tolerance "
        f"{stored.tolerance:.1%})"
    )


def _add_tolerance(observation: Observation, noisy: Observation, aspect: FingerprintComponent) -> Observation:
    minimum = _MIN_GRADIENT_TOLERANCE if aspect is FingerprintComponent.GRADIENTS else _MIN_TOLERANCE
    tolerance = minimum + _NOISE_DISTANCE_FACTOR * observation.compute_relative_distance(noisy)
    return replace(observation, tolerance=float(f"{tolerance:.2g}"))


def _record_eval_outputs(
    model: nn.Module, preprocessor: Preprocessor, input_shape: tuple[int, ...], noise: float = 0.0
) -> Observation:
    inputs = _create_seeded_inputs(input_shape, _CHECKPOINT_BATCH_SIZE, noise)
    # Scale the samples from low to high contrast, so that activations cover the range produced by real data.
    inputs *= torch.logspace(-2, 2, len(inputs), base=2).view(-1, *[1] * len(input_shape))
    if isinstance(preprocessor, ImageNormalizer):
        inputs = preprocessor((128 + 64 * inputs).clamp(0, 255).permute(0, 2, 3, 1).contiguous())
    with use_probe_mode(model):
        outputs, rng_digest = _call_model_with_rng_digest(model, inputs)
    return _summarize_tensor(outputs, _MAX_CHECKPOINT_VALUES, rng_digest)


def _record_untrained_model(
    entry: ModelEntry, spec: ModelInstanceSpec, noise: float = 0.0, training: bool = True
) -> Fingerprint:
    with use_seed(0, CPU):
        model = build_model(entry, spec)
    use_fast_dropout(model)  # The fast dropout generates identical masks on every CPU.
    inputs = _create_seeded_inputs(spec.input_shape, _FINGERPRINT_BATCH_SIZE, noise)
    parameters = list(model.parameters())
    observations = {FingerprintComponent.INITIAL_WEIGHTS: _summarize_norms(parameters)}
    fill_zero_weights(model)
    with use_probe_mode(model):
        outputs, rng_digest = _call_model_with_rng_digest(model, inputs)
    observations[FingerprintComponent.EVALUATION_OUTPUTS] = _summarize_tensor(
        outputs, _MAX_FINGERPRINT_VALUES, rng_digest
    )
    if training:
        observations |= _record_training_pass(model, inputs)
        observations[FingerprintComponent.INITIALIZER_RESULTS] = _record_initializer_results(
            entry, model, spec.input_shape, noise
        )
    shapes_digest = compute_digest([(list(parameter.shape), parameter.requires_grad) for parameter in parameters])
    libraries = f"torch {version('torch').partition('+')[0]}, timm {version('timm')}, {platform.machine()}"
    configuration = (list(spec.input_shape), spec.num_outputs, spec.numeric_input_indices, spec.model.arguments)
    return Fingerprint(*configuration, shapes_digest, libraries, observations)


def _record_training_pass(model: nn.Module, inputs: Tensor) -> dict[FingerprintComponent, Observation]:
    buffers_before = {name: buffer.clone() for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    with use_probe_mode(model, training=True), torch.enable_grad():
        outputs, rng_digest = _call_model_with_rng_digest(model, inputs)
        if outputs.requires_grad:
            outputs.backward(_sample_seeded_normal(outputs.shape, seed=2).to(outputs.dtype))
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        buffers_after = dict(model.named_buffers())
        updates = [
            buffers_after[name] - old_buffer
            for name, old_buffer in buffers_before.items()
            if name in buffers_after and buffers_after[name].shape == old_buffer.shape
        ]
    return {
        FingerprintComponent.TRAINING_OUTPUTS: _summarize_tensor(outputs, _MAX_FINGERPRINT_VALUES, rng_digest),
        FingerprintComponent.GRADIENTS: _summarize_norms(gradients, rng_digest),
        FingerprintComponent.STATE_UPDATES: _summarize_norms(updates, rng_digest),
    }


def _record_initializer_results(
    entry: ModelEntry, model: nn.Module, shape: tuple[int, ...], noise: float
) -> Observation:
    """Return the parameter norms after running the initializer of `entry`.

    Only norms are compared, because an initializer may use eigenvectors, whose signs differ between CPUs.
    """
    if entry.initialise:
        # `entry.initialise` may raise on a small synthetic batch, in which case the Observation is empty.
        with suppress(Exception), use_probe_mode(model):
            entry.initialise(model, _create_seeded_inputs(shape, 8 * _FINGERPRINT_BATCH_SIZE, noise))
            return _summarize_norms(model.parameters())
    return Observation([])


def _create_seeded_inputs(shape: tuple[int, ...], max_count: int, noise: float) -> Tensor:
    batch_shape = (max(min(max_count, _MAX_BATCH_VALUES // math.prod(shape)), 2), *shape)
    return _sample_seeded_normal(batch_shape, seed=0) * (1 + noise * _sample_seeded_normal(batch_shape, seed=1))


def _sample_seeded_normal(shape: Iterable[int], seed: int) -> Tensor:
    """Sample from a standard normal with RandomState, whose stream is stable across NumPy versions."""
    return torch.tensor(np.random.RandomState(seed).standard_normal(tuple(shape)), dtype=torch.float32)


def _call_model_with_rng_digest(model: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, str]:
    """Return the outputs and the RNG digest. The digest is empty if the call did not use the RNG."""
    outputs, is_random = call_and_detect_randomness(model, inputs.clone())
    return outputs, _compute_rng_digest() if is_random else ""


@cache
def _compute_rng_digest() -> str:
    generator = torch.Generator().manual_seed(0)
    samples = [
        torch.empty(64).bernoulli_(0.5, generator=generator),
        torch.rand(64, generator=generator) > 0.5,
        torch.randn(64, generator=generator) > 0,
        torch.empty(64).exponential_(generator=generator) > 1,
        torch.randperm(64, generator=generator),
    ]
    return compute_digest([sample.tolist() for sample in samples])


def _summarize_norms(tensors: Iterable[Tensor], rng_digest: str = "") -> Observation:
    norms = [torch.linalg.vector_norm(tensor.detach().to_dense().abs(), dtype=torch.float64) for tensor in tensors]
    return _summarize_tensor(torch.tensor(norms), _MAX_FINGERPRINT_VALUES, rng_digest)


def _summarize_tensor(tensor: Tensor, max_count: int, rng_digest: str) -> Observation:
    """Return `tensor` as an Observation with at most `max_count` values.

    A larger tensor is reduced to `max_count` randomly signed sums, which approximately preserves distances.
    """
    values = tensor.detach().double().flatten().nan_to_num(0.0, 0.0, 0.0).numpy()
    if len(values) > max_count:
        signs = np.random.RandomState(0).choice([-1.0, 1.0], len(values))
        values = np.bincount(np.arange(len(values)) % max_count, signs * values)
    return Observation([float(f"{value:.6g}") for value in values], generator=rng_digest)
