"""Tests that the CLI, the Python API and TOML files parse and validate options identically."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import BadInputError, Recipe
from bench.cli.parser import make_parser
from bench.config.options import OPTIONS, Options
from bench.config.parsing import parse_options
from bench.config.recipe import RECIPE_FIELDS

BOUNDED_OPTIONS = [option for option in OPTIONS.values() if option.limits]
# Valid values for the options that have their own syntax.
EXAMPLE_VALUES = {"encoding": ["Latin-1", "windows-1251"], "split": ["Random", "time:a b", "group:a:b"]}
DATASET_FREE_OPTIONS = ("input_shape", "example_inputs", "outputs")
CHANNEL_STATISTICS = st.lists(st.floats(0.1, 1), min_size=1, max_size=3)


def make_value_strategy(option):
    if option.value_type is bool:
        return st.just(True)
    if option.value_type is dict:
        return st.dictionaries(st.sampled_from(["lr", "width"]), st.lists(st.integers(0, 9), min_size=1), min_size=1)
    if option.name in EXAMPLE_VALUES:
        return st.sampled_from(EXAMPLE_VALUES[option.name])
    if option.choices:
        element = st.sampled_from(list(option.choices))
    elif option.limits:
        element = (st.integers if option.value_type is int else st.floats)(*option.limits)
    else:
        element = st.from_regex(r"[a-zé$'][a-z =$']{0,6}[a-z]", fullmatch=True)
    return st.lists(element, min_size=1, max_size=3) if option.is_sequence else element


def make_options_strategy(*excluded_names, **required_strategies):
    optional_strategies = {
        name: make_value_strategy(option)
        for name, option in OPTIONS.items()
        if not option.local and name not in (*excluded_names, *required_strategies)
    }
    return st.fixed_dictionaries(required_strategies, optional=optional_strategies)


COMPATIBLE_OPTIONS = st.one_of(
    make_options_strategy(*DATASET_FREE_OPTIONS, "tune", "mean", "std"),
    make_options_strategy(
        *DATASET_FREE_OPTIONS, "measure", "set", "epochs", mean=CHANNEL_STATISTICS, std=CHANNEL_STATISTICS
    ),
    make_options_strategy(
        "dataset", "test", "example_inputs", "measure", "tune", "mean", "std", input_shape=st.just([3, 8, 8])
    ),
)


def format_toml_entry(name, value):
    if isinstance(value, dict):
        return "\n".join(format_toml_entry(f"{name}.{key}", values) for key, values in value.items())
    return f"{name.replace('_', '-')} = {json.dumps(value)}"


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "run.toml"


@pytest.fixture(scope="module")
def parser():
    return make_parser()


@given(COMPATIBLE_OPTIONS)
def test_toml_matches_python_options(config_path, values):
    config_path.write_text("\n".join(format_toml_entry(name, value) for name, value in values.items()))
    assert parse_options(config_path) == parse_options(**values)


@given(COMPATIBLE_OPTIONS)
def test_stored_command_round_trips(parser, values):
    options = parse_options(**values)
    arguments = vars(parser.parse_args(shlex.split(options.format_command("run"))[3:]))
    assert parse_options(**{name: arguments[name] for name in OPTIONS}) == options


@pytest.mark.parametrize("option", BOUNDED_OPTIONS, ids=lambda option: option.name)
def test_invalid_value_error_states_limits(option):
    low, high = option.limits
    for invalid_value in (low - 1, high + 1, float("nan"), "many", True):
        with pytest.raises(BadInputError, match=f"{option.flag} must be .* from {low:,} to {high:,}"):
            parse_options(**{option.name: invalid_value})


def test_option_values_are_coerced():
    options = parse_options(seeds=np.arange(2), modes=" FP32, amp,fp32,", epochs="3", set={"sizes": [[8, 4], [2]]})
    assert options == Options(seeds=(0, 1), modes=("fp32", "amp"), epochs=3, set={"sizes": ((8, 4), (2,))})


@pytest.mark.parametrize(
    "values,message",
    [
        ({"epoch": 3}, "Did you mean epochs"),
        ({"set": 3}, "NAME=VALUE"),
        ({"set": {"layer": object}}, "must be a number, a name"),
    ],
)
def test_invalid_option_is_rejected(values, message):
    with pytest.raises(BadInputError, match=message):
        parse_options(**values)


@pytest.mark.parametrize("field", RECIPE_FIELDS.values(), ids=lambda field: field.name)
def test_recipe_rejects_invalid_value(field):
    invalid_value = field.limits[0] - 1 if field.limits else "invalid"
    with pytest.raises(BadInputError, match=field.name):
        replace(Recipe(), **{field.name: invalid_value})


def test_recipe_converts_values_to_builtin_types():
    recipe = Recipe(epochs="5", batch_size=np.int64(8), lr=np.float32(0.5))
    assert json.dumps([recipe.epochs, recipe.batch_size, recipe.lr]) == "[5, 8, 0.5]"


@pytest.fixture
def help_sections(cli):
    """Return the sections of `run --help` by heading."""
    exit_status, output = cli("run", "--help")
    assert exit_status == 0
    return {section.partition(":")[0]: section for section in output.split("\n\n")}


def test_help_lists_options_by_group(help_sections):
    assert all(f"  {option.flag} " in help_sections[option.group] for option in OPTIONS.values())


def test_help_lists_recipe_fields(help_sections):
    assert all(f"  {name} " in help_sections["Recipe fields, for --set"] for name in RECIPE_FIELDS)


def test_help_states_default_models(help_sections):
    assert "By default mlp,cnn;" in " ".join(help_sections["Models"].split())
