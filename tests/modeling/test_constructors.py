"""Argument resolution for model builders, and the memory limit during construction."""

from __future__ import annotations

from dataclasses import dataclass, field

import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bench
import example_models
from bench.config.options import format_cli_value
from bench.config.parsing import parse_options
from bench.config.specs import ModelInstanceSpec, ModelSpec
from bench.errors import ModelError
from bench.modeling import building
from bench.modeling.building import construct_model
from bench.modeling.constructors import call_constructor
from bench.modeling.summary import compute_model_stats
from bench.registry import lookup

pytestmark = pytest.mark.usefixtures("no_html_report")
CIFAR_SHAPE = (3, 32, 32)


def construct_from_builder(build, input_shape=CIFAR_SHAPE, **arguments):
    instance_spec = ModelInstanceSpec(
        ModelSpec("net", "python:net", arguments), input_shape, 7, allows_any_outputs=True
    )
    return construct_model(bench.ModelEntry("net", build), instance_spec)


@pytest.mark.parametrize(
    "constructor,expected",
    [
        (lambda input_shape, outputs, width=3: (input_shape, outputs), (CIFAR_SHAPE, 7)),
        (lambda input_shape, outputs, /: (input_shape, outputs), (CIFAR_SHAPE, 7)),
        (lambda shape, num_classes: (shape, num_classes), (CIFAR_SHAPE, 7)),
        (lambda num_classes, input_shape: (input_shape, num_classes), (CIFAR_SHAPE, 7)),
        (lambda num_classes=10, width=16: (num_classes, width), (7, 16)),
        (lambda in_channels, num_classes: (in_channels, num_classes), (3, 7)),
        (lambda depth=2, *, in_chans=1, img_size=224, n_classes=2: (in_chans, img_size, n_classes), (3, 32, 7)),
        (lambda in_features, output_dim: (in_features, output_dim), (3072, 7)),
        (lambda input_size=28, num_classes=2: (input_size, num_classes), (28, 7)),
        (lambda out_dim=128, num_classes=2: (out_dim, num_classes), (128, 7)),
        (lambda channels=1: channels, 3),
        (lambda nClasses, inChannels: (nClasses, inChannels), (7, 3)),
        (lambda **kwargs: kwargs, {"num_classes": 7}),
        (lambda: "no arguments", "no arguments"),
    ],
)
def test_arguments_are_matched_by_parameter_name(constructor, expected):
    assert call_constructor(constructor, CIFAR_SHAPE, 7, {}, validate_forward=lambda model: None) == expected


def test_forwarding_subclass_uses_base_class_signature():
    class ForwardingResNet(example_models.SmallResNet):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    assert construct_from_builder(ForwardingResNet, width=4).head.weight.shape == (7, 16)


@pytest.mark.parametrize(
    "build,message",
    [
        (lambda s, n: None, r"needs `s`, `n`\. Pass --set s=VALUE --set n=VALUE.*named `input_shape`"),
        (lambda widths, piece_count=2: None, r"needs `widths`\. Pass --set widths=VALUE"),
        (lambda shape: None, "needs `shape`"),
        (lambda depth, num_classes: None, "needs `depth`"),
        (lambda d_in, outputs: d_in[0], "called with outputs=7, d_in=3072.*named `input_shape`"),
        (lambda out_dim=1, output_size=2: None, "both `out_dim` and `output_size`"),
        (lambda channels: nn.Conv2d(3, channels, 3), "does not determine that argument. Pass --set channels="),
        (lambda input_size: nn.Linear(input_size, 5), "at 32 and at 3072, so the data does not determine"),
        (eval("lambda args: args.depth", {}), r"reads `args\.depth`\. Pass --set args\.depth=VALUE"),
    ],
)
def test_error_names_missing_or_ambiguous_argument(build, message):
    with pytest.raises(ModelError, match=message):
        construct_from_builder(build)


def prepend_flatten(layer):
    return nn.Sequential(nn.Flatten(), layer)


@pytest.mark.parametrize(
    "build,input_shape,weight_shape",
    [
        (lambda channels: nn.Conv2d(channels, 5, 1), (1, 8, 8), (5, 1, 1, 1)),
        (lambda channels=64: nn.Conv2d(3, channels, 1), (1, 8, 8), (64, 3, 1, 1)),
        (lambda in_features, num_features=64: nn.Linear(in_features, num_features), (9,), (64, 9)),
        (lambda num_features=64: nn.Linear(num_features, 5), (9,), (5, 9)),
        (lambda input_size=784: prepend_flatten(nn.Linear(input_size, 5)), (1, 8, 8), (5, 64)),
        (lambda input_size: prepend_flatten(nn.Linear(input_size**2, 5)), (1, 8, 8), (5, 64)),
    ],
)
def test_ambiguous_parameter_is_resolved_by_forward_pass(build, input_shape, weight_shape):
    assert next(construct_from_builder(build, input_shape).parameters()).shape == weight_shape


def build_for_vectors(input_size, num_classes):
    return nn.Sequential(nn.Linear(input_size, 32), nn.ReLU(), nn.Linear(32, num_classes))


def test_implicit_flatten_matches_explicit_flatten(run):
    def build_for_images(input_size, num_classes):
        return prepend_flatten(build_for_vectors(input_size, num_classes))

    implicit, explicit = run([build_for_vectors, build_for_images], epochs=2).summary.itertuples()
    assert implicit.trained_params == explicit.trained_params == 65 * 32 + 33 * 10
    assert implicit.temperature == explicit.temperature
    assert implicit.test_score == explicit.test_score > 0.5


def test_images_are_not_flattened_for_sequence_model(run):
    def build_encoder(outputs):
        return nn.Sequential(nn.TransformerEncoderLayer(64, 2, 16, batch_first=True), nn.Linear(64, outputs))

    (model_stats,) = run(build_encoder, measure="size").results.sizes.values()
    assert "on a batch of shape (2, 1, 8, 8)" in str(model_stats.status)


@dataclass
class NetConfig:
    width: int = 16
    num_classes: int = 1000
    in_features: int = 64
    extra_widths: list[int] = field(default_factory=list)


class PydanticConfig(pydantic.BaseModel):
    width: int = 16
    num_classes: int = 1000


def build_from_config(config):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, config.width), nn.Linear(config.width, config.num_classes))


def build_with_annotated_config(settings: NetConfig):
    return build_from_config(settings)


def build_with_default_config(settings=NetConfig(width=4)):  # noqa: B008
    return build_from_config(settings)


def build_with_optional_config(config: NetConfig | None = None):
    return build_from_config(config or NetConfig())


def build_with_pydantic_config(config: PydanticConfig):
    return build_from_config(config)


@pytest.mark.parametrize(
    "build,default_width",
    [
        (build_from_config, 16),
        (build_with_annotated_config, 16),
        (build_with_default_config, 4),
        (build_with_optional_config, 16),
        (build_with_pydantic_config, 16),
    ],
)
def test_config_object_combines_defaults_with_class_count(build, default_width):
    assert construct_from_builder(build, (1, 8, 8))[2].weight.shape == (7, default_width)


@pytest.mark.parametrize(
    "build,field_path",
    [
        (build_from_config, "config.width"),
        (build_with_annotated_config, "settings.width"),
        (build_with_default_config, "settings.width"),
        (build_with_optional_config, "config.width"),
        (build_with_pydantic_config, "config.width"),
    ],
)
def test_override_sets_config_field(build, field_path):
    assert construct_from_builder(build, (1, 8, 8), **{field_path: 5})[2].weight.shape == (7, 5)


@pytest.mark.parametrize(
    "build",
    [lambda widths: [1] + widths, lambda widths: (1,) + widths, lambda widths=(): (1,) + widths],  # noqa: RUF005
)
def test_sequence_argument_is_converted_to_required_type(build):
    assert list(call_constructor(build, CIFAR_SHAPE, 7, {"widths": (2, 3)})) == [1, 2, 3]


scalar_values = st.integers() | st.booleans() | st.sampled_from([0.5, 1e-5, "relu"])
override_values = st.recursive(scalar_values, lambda items: st.lists(items, max_size=3).map(tuple), max_leaves=6)


@given(st.lists(override_values, min_size=1, max_size=3, unique=True).map(tuple))
def test_override_values_round_trip_through_cli_format(values):
    assert repr(parse_options(set=f"widths={format_cli_value(values)}").set["widths"]) == repr(values)


@pytest.mark.parametrize("text", ["widths=[1,2", "widths=[1],2]"])
def test_unbalanced_brackets_are_rejected(text):
    with pytest.raises(bench.BadInputError, match="unbalanced brackets"):
        parse_options(set=text)


CONFIGURABLE_MODEL_SOURCE = """
from dataclasses import dataclass
from torch import nn

@dataclass
class Config:
    width: int = 16

def build(widths, config, num_classes, rank=1):
    sizes = [64] + widths + [config.width * rank, num_classes]
    return nn.Sequential(nn.Flatten(), *map(nn.Linear, sizes, sizes[1:]))
"""


@pytest.fixture
def sweep_command(tmp_path):
    """Return the CLI arguments that sweep a list argument and override a config field."""
    (tmp_path / "net.py").write_text(CONFIGURABLE_MODEL_SOURCE)
    command = ["run", f"--models={tmp_path}/net.py", "--dataset=digits", "--measure=accuracy", "--epochs=1"]
    return [*command, "--set=widths=[8,4],[6]", "--set=config.width=3", "--out", tmp_path / "run"]


@pytest.mark.integration
def test_override_matching_recipe_and_builder_is_rejected(cli, sweep_command):
    exit_status, output = cli(*sweep_command, "--set=rank=2")
    assert exit_status == 2
    assert "--set recipe.rank=VALUE or --set model.rank=VALUE" in output


@pytest.mark.integration
def test_list_and_config_overrides_round_trip_through_stored_run(cli, sweep_command, tmp_path):
    for _ in range(2):  # The second command resumes the run.
        assert cli(*sweep_command, "--set=model.rank=2", "--set=recipe.rank=0")[0] == 0
    stored_run = bench.load(tmp_path / "run")
    assert stored_run.summary.setting.tolist() == ["widths=[8,4]", "widths=[6]"]
    assert stored_run.sizes.params.tolist() == [520 + 36 + 30 + 70, 390 + 42 + 70]
    assert stored_run.model().module[-1].in_features == 6


@pytest.mark.parametrize(
    "build,message",
    [
        (lambda: nn.Sequential(*(nn.Linear(4000, 4000, bias=False) for _ in range(100))), "1,600,000,000 parameters"),
        (lambda: nn.ParameterList([torch.randn(10**6, 10**6)]), "1,000,000,000,000 parameters"),
        # This case runs until `_COUNTING_TIMEOUT_SECONDS` expires.
        pytest.param(
            lambda: nn.ModuleList(nn.Linear(4000, 4000) for _ in range(10**9)),
            "too large to be measured",
            marks=pytest.mark.integration,
        ),
        (lambda: nn.Linear(int(torch.ones(()).item()) * 10**5, 10**4), "too large to be measured"),
    ],
)
def test_oversized_model_is_rejected_before_allocation(monkeypatch, build, message):
    monkeypatch.setattr(building, "get_free_memory", lambda device: 10**9)
    monkeypatch.setattr(building, "_UNCHECKED_BYTES", 10**6)
    monkeypatch.setattr(nn.Linear, "reset_parameters", lambda layer: layer.weight.is_meta or pytest.fail("allocated"))
    with pytest.raises(ModelError, match=message):
        compute_model_stats(ModelInstanceSpec(lookup.resolve_model_spec(build), (4000,), 0, allows_any_outputs=True))


def test_model_within_memory_limit_is_built_after_meta_pass(monkeypatch):
    monkeypatch.setattr(building, "_UNCHECKED_BYTES", 1000)
    assert compute_model_stats(ModelInstanceSpec(lookup.resolve_model_spec("linear"), (64,), 10)).params == 650
