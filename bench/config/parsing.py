"""Parsing and validation of option values from the command line, Python or a TOML file."""

import codecs
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.config.declaration import FieldSpec
from bench.config.options import (
    COMMIT_DEFAULTS,
    OPTIONS,
    RECIPES,
    Options,
    PythonObject,
    format_cli_value,
    get_commit_options,
)
from bench.config.specs import OverrideValue, SplitRule
from bench.errors import BadInputError, make_unknown_name_error
from bench.tasks import normalize_metric_name

Sweep = dict[str, tuple[OverrideValue, ...]]


def parse_options(config: Path | str | None = None, **overrides: Any) -> Options:
    """Return the validated options. `overrides` take precedence over the TOML file `config`; None means unset."""
    return _merge_and_validate_options(_read_config(Path(config)) if config else {}, overrides)


def parse_commit_options(command: str, config: Path | str | None = None, **overrides: Any) -> Options:
    """Return the validated options of `command`, which is `check` or `history`.

    `config` may be a TOML file written for `run`. Its options that `command` does not support are ignored.
    """
    supported_options = get_commit_options(command)
    if unsupported_names := overrides.keys() - supported_options.keys():
        raise make_unknown_name_error("option", min(unsupported_names), supported_options)
    file_values = _read_config(Path(config)) if config else {}
    file_values = {
        name: value for name, value in file_values.items() if name in supported_options or name not in OPTIONS
    }
    options = _merge_and_validate_options(COMMIT_DEFAULTS[command] | file_values, overrides)
    if "models" not in file_values and overrides.get("models") is None:
        raise BadInputError(
            f"`{command}` requires --models; got none. "
            "Specify the models of this repository with --models, such as ./my_net.py:build."
        )
    if "layers" in options.measure:
        raise BadInputError(
            f"`{command}` accepts size, speed and accuracy in --measure; got {','.join(options.measure)}. "
            "Remove `layers` from --measure: the layers that cause a regression are always reported."
        )
    if "robustness" in options.measure:
        raise BadInputError(
            f"`{command}` accepts size, speed and accuracy in --measure; got {','.join(options.measure)}. "
            "Remove `robustness` from --measure: it is not compared between commits."
        )
    return options


def _merge_and_validate_options(file_values: dict[str, Any], overrides: dict[str, Any]) -> Options:
    explicit_values = {name: value for name, value in overrides.items() if value is not None}
    sweep = _parse_sweep(file_values.pop("set", {})) | _parse_sweep(explicit_values.pop("set", {}))
    values = {name: _parse_option_value(name, value) for name, value in (file_values | explicit_values).items()}
    if "epochs" in sweep and "epochs" in values:
        raise BadInputError(
            f"epochs is specified twice; got --epochs {values['epochs']} and "
            f"--set epochs={format_cli_value(sweep['epochs'])}. Pass only one of them, not both."
        )
    if "robustness" in values.get("measure", ()):  # Robustness is measured on trained models.
        values["measure"] = tuple(dict.fromkeys([*values["measure"], "accuracy"]))
    options = Options(**values, set=sweep)
    _check_option_conflicts(options, values.keys())
    if not options.has_dataset and "measure" not in values:
        return replace(options, measure=("size", "speed"))
    return options


def _check_option_conflicts(options: Options, specified_names: Collection[str]) -> None:
    """Raise BadInputError if `options` are inconsistent. `specified_names` are the options that the user set."""
    source_names = [name for name in ("dataset", "input_shape", "example_inputs") if name in specified_names]
    sources = [OPTIONS[name].flag for name in source_names]
    is_pixel_table = sources == ["--dataset", "--input-shape"] and options.has_dataset
    if len(sources) > 1 and not is_pixel_table:
        raise BadInputError(
            f"{' and '.join(sources)} each define the inputs; got {_format_options(options, source_names)}. "
            "Pass only one of them."
        )
    is_training_run = options.has_dataset and "accuracy" in options.measure
    if not options.has_dataset and "measure" in specified_names and "accuracy" in options.measure:
        raise BadInputError(f"--measure accuracy requires --dataset; got {_format_options(options, source_names)}.")
    if options.test and not options.has_dataset:
        raise BadInputError(f"--test {options.test} requires --dataset; got {_format_options(options, source_names)}.")
    if options.outputs and options.has_dataset:
        raise BadInputError(
            f"A dataset determines the number of outputs; got {_format_options(options, ['outputs', 'dataset'])}. "
            "Pass --outputs only with --input-shape or --example-inputs."
        )
    if (options.mean is None) != (options.std is None):
        specified_option = _format_options(options, ["std" if options.mean is None else "mean"])
        raise BadInputError(f"Pass both --mean and --std; got only {specified_option}.")
    if options.tune and (not is_training_run or options.epochs == 0):
        conflicting_names = ["epochs"] if is_training_run else ["measure"] if options.has_dataset else source_names
        raise BadInputError(
            f"--tune {options.tune} requires --dataset, --measure accuracy and --epochs of at least 1; "
            f"got {_format_options(options, conflicting_names)}."
        )
    if options.tune and any(len(values) > 1 for values in options.set.values()):
        swept_fields = [f"{len(values)} values for {name}" for name, values in options.set.items() if len(values) > 1]
        raise BadInputError(
            "--tune cannot be combined with a sweep: expected one value for each name in --set; "
            f"got {', '.join(swept_fields)}."
        )


def _format_options(options: Options, names: Iterable[str]) -> str:
    """Format the options `names` with their values in `options`, as in "--epochs 0 and --outputs 3"."""
    return " and ".join(f"{OPTIONS[name].flag} {format_cli_value(getattr(options, name))}" for name in names)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadInputError(f"Cannot read the options in --config {path}: {error}. Pass a valid TOML file.") from error
    return {name.replace("-", "_"): value for name, value in table.items()}


def _parse_option_value(name: str, raw_value: object) -> Any:
    if name not in OPTIONS:
        raise make_unknown_name_error("option", name, OPTIONS)
    option = OPTIONS[name]
    if option.repeatable:
        return _to_string_tuple(raw_value)
    if option.is_sequence:
        items = [_parse_single_value(option, item) for item in _to_item_list(raw_value)]
        unique_items = _deduplicate_values(option.flag, items)
        return tuple(items) if option.allow_duplicates else unique_items
    return _parse_single_value(option, raw_value)


def _parse_single_value(option: FieldSpec, raw_value: object) -> Any:
    if option.name == "models" and callable(raw_value):
        return raw_value
    if option.python_type == "object" and not isinstance(raw_value, str | Path):
        return PythonObject(raw_value)
    # Convert to a string, so that Python and TOML accept the same values as the command line. For example, True is not
    # a valid number of epochs.
    text = str(raw_value)
    if option.name in _OPTION_NORMALIZERS:
        text = _OPTION_NORMALIZERS[option.name](text)
    if option.choices or (option.name == "recipe" and text.lower() in RECIPES):
        text = text.lower()
    value = option.validate_value(text, option.flag)
    return value.expanduser() if isinstance(value, Path) else value


def _normalize_encoding_name(text: str) -> str:
    try:
        "a".encode(text)  # `str.encode` rejects codecs that are not text encodings, such as base64.
        return codecs.lookup(text).name
    except (LookupError, ValueError):
        raise BadInputError(f"--encoding must be the name of a text encoding, such as cp1252, got {text}.") from None


_OPTION_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "metric": normalize_metric_name,
    "encoding": _normalize_encoding_name,
    "split": lambda text: str(SplitRule.parse(text)),
}


def _to_string_tuple(raw_value: object) -> tuple[str, ...]:
    """Return the values of a repeatable option as strings.

    They are split at commas later, when the table's column names are known, because a name may contain a comma.
    """
    if isinstance(raw_value, Mapping):
        return tuple(f"{name}={value}" for name, value in raw_value.items())
    return (raw_value,) if isinstance(raw_value, str) else tuple(map(str, _to_item_list(raw_value)))


def _to_item_list(raw_value: object) -> list[Any]:
    if isinstance(raw_value, str):
        return [item.strip() for item in raw_value.split(",") if item.strip()]
    # An nn.Sequential is iterable, but is a single model.
    is_collection = isinstance(raw_value, Iterable) and not callable(raw_value)
    return list(raw_value) if is_collection else [raw_value]  # type: ignore[call-overload]


def _deduplicate_values(display_name: str, items: list[Any]) -> tuple[Any, ...]:
    if not items:
        raise BadInputError(f"{display_name} is empty. Pass at least one value.")
    return tuple(dict.fromkeys(items))


def _parse_sweep(raw_value: object) -> Sweep:
    if isinstance(raw_value, Mapping):
        pairs = list(raw_value.items())
    else:
        texts = [raw_value] if isinstance(raw_value, str) else _to_item_list(raw_value)
        pairs = [_parse_assignment(str(text)) for text in texts]
    sweep: Sweep = {}
    for key, values in pairs:
        name = str(key).strip().replace("-", "_")
        previous_values = sweep.get(name, ())
        sweep[name] = _deduplicate_values(
            f"--set {name}",
            [*previous_values, *(_parse_literal(name, item) for item in _split_sweep_values(name, values))],
        )
    return sweep


def _split_sweep_values(name: str, values: object) -> list[Any]:
    """Split `values` into the individual values of the field `name`.

    In a string, square brackets or parentheses enclose a list, which counts as one value.
    """
    if not (isinstance(values, str) and re.search(r"(^|,)\s*[\[(]", values)):
        return _to_item_list(values)
    stack: list[list[Any]] = [[]]
    for token in re.split(r"([][(),])", values):
        if token in ("[", "("):
            stack.append([])
        elif token in ("]", ")") and len(stack) > 1:
            items = stack.pop()
            stack[-1].append(tuple(_parse_literal(name, item) for item in items))
        elif token in ("]", ")"):
            stack.clear()
            break
        elif token.strip() not in ("", ","):
            stack[-1].append(token.strip().strip("'\"") if len(stack) > 1 else token.strip())
    if len(stack) != 1:
        raise BadInputError(f"--set {name}={values} has unbalanced brackets. A list is written as {name}=[64,32].")
    return stack[0]


def _parse_assignment(text: str) -> tuple[str, str]:
    name, separator, values = text.partition("=")
    if not separator:
        raise BadInputError(f"--set {text}: expected NAME=VALUE or NAME=VALUE,VALUE, such as lr=0.1,0.2.")
    return name, values


def _parse_literal(name: str, value: object) -> OverrideValue:
    """Convert `value` to an override value.

    Model arguments have no declared types, so a string is parsed as the first type that matches: int, float, bool or
    str.
    """
    if isinstance(value, str):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value)
        return {"true": True, "false": False}.get(value.lower(), value)
    if isinstance(value, tuple | list):
        return tuple(item if isinstance(item, str) else _parse_literal(name, item) for item in value)
    if value is None or isinstance(value, int | float):
        return value
    raise BadInputError(f"--set {name} must be a number, a name, true or false, or a tuple of these, got {value!r}.")
