"""The training recipe: the hyperparameters that determine how a model is trained."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from bench.config.declaration import declare_field, document_fields, get_field_specs
from bench.config.modes import MODES

_MILLION = 1_000_000


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters for training a model. The defaults are the `plain` recipe.

    Each recipe field is a keyword argument of the constructor and a read-only attribute.

    Raises:
        BadInputError: If the value of a field has the wrong type or is out of range.
    """

    # The default of a new field must preserve the previous behavior, because stored runs that lack the field are loaded
    # with the default.
    epochs: int = declare_field(10, "The number of passes over the training split.", limits=(0, 100_000))
    batch_size: int = declare_field(128, "The number of samples in each training step.", limits=(1, _MILLION))
    min_steps: int = declare_field(
        0,
        "The minimum number of steps per epoch. On a small dataset, the batch size is reduced (to no less than 16) "
        "to reach it, and the learning rates are scaled by the square root of that reduction, except Muon's with "
        "muon_on=thin. 0 disables this.",
        limits=(0, _MILLION),
    )
    optimizer: str = declare_field(
        "adam",
        "The optimizer. With muon, Muon updates the weights selected by muon_on, and AdamW updates the rest.",
        choices=("sgd", "adam", "adamw", "muon"),
    )
    lr: float = declare_field(1e-3, "The peak learning rate.", limits=(0, math.inf))
    lr_width: int = declare_field(
        0,
        "The reference width for scaling lr to the model. lr is multiplied, and weight_decay divided, by this value "
        "over the model's largest fan-in. 0 disables this.",
        limits=(0, _MILLION),
    )
    muon_lr: float = declare_field(
        0.1, "The peak learning rate of the weights that Muon updates.", limits=(0, math.inf)
    )
    momentum: float = declare_field(0.0, "The Nesterov momentum of SGD and Muon.", limits=(0, 0.9999))
    weight_decay: float = declare_field(
        0.0, "The weight decay. It is not applied to biases or normalization layers.", limits=(0, math.inf)
    )
    schedule: str = declare_field(
        "constant",
        "The learning rate schedule. The linear schedule warms up, stays at the peak, and then decays to zero.",
        choices=("constant", "linear"),
    )
    warmup: float = declare_field(
        0.1, "The fraction of the training steps during which the linear schedule warms up.", limits=(0, 0.99)
    )
    hold: float = declare_field(
        0.0, "The fraction of the training steps after which the linear schedule starts to decay.", limits=(0, 0.99)
    )
    label_smoothing: float = declare_field(
        0.0, "The label smoothing factor of the cross-entropy loss.", limits=(0, 0.99)
    )
    flip: bool = declare_field(False, "Flip each training image horizontally in alternate epochs.")
    shift: int = declare_field(
        0, "Translate each training image by a random offset of up to this many pixels.", limits=(0, 64)
    )
    cutout: float = declare_field(
        0.0,
        "Erase a random square from each training image. The value is the square's side as a fraction of the image's "
        "side.",
        limits=(0, 1),
    )
    inputs: str = declare_field(
        "standardise",
        "The input preprocessing: unit divides pixels by 255, standardise normalizes each channel, and whiten "
        "decorrelates the pixels. For a table, unit disables the power transform and the scaling of the target.",
        choices=("unit", "standardise", "whiten"),
    )
    damping: float = declare_field(
        0.5,
        "The constant that whitening adds to each variance, which limits how much it amplifies low-variance "
        "components.",
        limits=(1e-9, math.inf),
    )
    frequencies: int = declare_field(
        0,
        "The number of lowest DCT frequencies per image side from which whitening computes principal components. 0 "
        "uses all frequencies.",
        limits=(0, 1024),
    )
    components: int = declare_field(
        0,
        "The number of leading principal components of the whitened input that training starts with (see "
        "detail_fraction). 0 uses all components.",
        limits=(0, _MILLION),
    )
    first_resolution: float = declare_field(
        1.0,
        "The initial image size for progressive resizing, as a fraction of the full size. Images grow to full size "
        "over the first 70% of the epochs.",
        limits=(0.1, 1),
    )
    resize: int = declare_field(
        0, "Resize images on the device to a square with this side, in pixels. 0 disables this.", limits=(0, 1024)
    )
    init: str = declare_field(
        "model",
        "The weight initialization: model runs the model entry's initializer, and torch skips it. identity "
        "initializes the first convolution to whiten its input, and widening convolutions to the identity. normal "
        "uses a standard deviation of 0.01.",
        choices=("model", "torch", "identity", "normal", "unit-normal", "xavier", "he"),
    )
    keep: str = declare_field(
        "best",
        "The epoch whose weights are kept. best selects by validation score and breaks ties by validation loss; "
        "lowest-loss uses only that loss, which is less noisy on a small validation split.",
        choices=("best", "lowest-loss", "last"),
    )
    mode: str = declare_field(
        "auto",
        "The execution mode (precision and compiler) for training. auto selects one from the device and the model.",
        choices=("auto", *MODES),
    )
    muon_on: str = declare_field(
        "filters",
        "The weights that Muon updates: filters selects convolution filters, constrained to a fixed norm; matrices "
        "selects all hidden weight matrices, with weight decay; thin selects the hidden matrices that have a "
        "dimension of at most 256.",
        choices=("filters", "matrices", "thin"),
    )
    max_steps: int = declare_field(
        0,
        "The maximum number of training steps. On a large dataset, epochs is reduced (to no less than 10) to meet "
        "it. 0 disables this.",
        limits=(0, 1000 * _MILLION),
    )
    muon_decay: float = declare_field(
        0.0, "The weight decay of the matrices that Muon updates. 0 uses weight_decay.", limits=(0, math.inf)
    )
    rank: int = declare_field(
        0,
        "Train each hidden linear layer as a low-rank factorization of this rank, if its width is at least four "
        "times the rank. 0 disables this.",
        limits=(0, _MILLION),
    )
    warp: float = declare_field(
        0.0,
        "The maximum strength, as a fraction, of a random affine transform applied to each training image.",
        limits=(0, 0.4),
    )
    jitter: float = declare_field(
        0.0, "Randomly change the brightness and contrast of each training image by up to this fraction.", limits=(0, 1)
    )
    detail_fraction: float = declare_field(
        0.0,
        "The final fraction of the epochs (at least one epoch) that trains on the entire whitened image, including "
        "the detail excluded by frequencies and components. With 0, that detail is never used.",
        limits=(0, 1),
    )
    centering: bool = declare_field(False, "Update each standard linear layer as if its inputs had zero mean.")

    def __post_init__(self) -> None:
        for name, field in RECIPE_FIELDS.items():
            value = getattr(self, name)
            validated_value = field.validate_value(value, name)
            # Do not convert `lr=1` to 1.0, because stored digests depend on the type.
            if type(value) not in (int, float):
                object.__setattr__(self, name, validated_value)

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy of this recipe with some fields replaced.

        Args:
            overrides: The new values, by field name.

        Returns:
            The new recipe.

        Raises:
            BadInputError: If a value has the wrong type or is out of range.
            TypeError: If a key of `overrides` is not a recipe field.
        """
        return replace(self, **overrides)


RECIPE_FIELDS = get_field_specs(Recipe)
document_fields("Attributes", RECIPE_FIELDS)(Recipe)
