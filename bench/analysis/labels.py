"""Labels for displaying a model's results and for matching them between runs."""

from bench.config.specs import Overrides, OverrideValue

GROUP_LABEL_KEY = "arm"  # The override key that labels a study's trials and the best trial of a search.
TUNED_GROUP_LABEL = "searched"  # The value of GROUP_LABEL_KEY for the best trial of a search.
# The override keys of a search trial: its candidate number, and the base recipe that it varies.
CANDIDATE_KEY, BASE_RECIPE_KEY = "candidate", "base"
_FIELD_DISPLAY_NAMES = {"lr": "learning rate", "muon_lr": "Muon's learning rate", "init": "initialization"}


def serialize_overrides(overrides: Overrides) -> str:
    """Format `overrides` as `name=value` pairs, as on the command line and in the CSV files."""
    return ", ".join(
        str(value) if name == GROUP_LABEL_KEY else f"{name}={_format_nested_list(value)}"
        for name, value in overrides.items()
    )


def _format_nested_list(value: object) -> str:
    return f"[{','.join(map(_format_nested_list, value))}]" if isinstance(value, tuple | list) else str(value)


def format_field_name(name: str) -> str:
    return _FIELD_DISPLAY_NAMES.get(name, name.replace("_", " "))


def format_override_value(value: OverrideValue) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.12g}" if isinstance(value, float) else _format_nested_list(value)


def format_overrides(overrides: Overrides) -> str:
    return ", ".join(
        str(value) if name == GROUP_LABEL_KEY else f"{format_field_name(name)} {format_override_value(value)}"
        for name, value in overrides.items()
    )


def format_model_label(model: str, overrides: Overrides, run_name: str) -> str:
    qualifiers = ", ".join(filter(None, [format_overrides(overrides), run_name]))
    return f"{model} ({qualifiers})" if qualifiers else model
