"""The argument parser and its help text. Options of `run` and `study` are generated from their declarations."""

import argparse
import re
import shutil
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from bench.config.declaration import FieldSpec
from bench.config.options import COMMAND_OPTIONS, OPTIONS, format_cli_value
from bench.config.recipe import RECIPE_FIELDS
from bench.errors import BadInputError, make_unknown_name_error

_HELP_COLUMN = 28


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # Disable abbreviations, so that adding an option cannot make an existing command line ambiguous.
        super().__init__(allow_abbrev=False, formatter_class=_HelpFormatter, **kwargs)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Reject unknown options in the subcommand's parser, because only that parser can suggest the closest match."""
        parsed, extra_args = super().parse_known_args(args, namespace)
        if unknown_options := [token for token in extra_args if token.startswith("-")]:
            known_options = dict.fromkeys(re.findall(r"--[a-z][a-z-]*[a-z]", self.format_help()))
            raise make_unknown_name_error("option", unknown_options[0].partition("=")[0], known_options)
        if "runs" in parsed:  # argparse stops collecting RUN arguments at the first option.
            parsed.runs += map(Path, extra_args)
            return parsed, []
        return parsed, extra_args

    def error(self, message: str) -> NoReturn:
        raise BadInputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=_HELP_COLUMN)


def make_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="python -m bench", description="Measure the accuracy, size and speed of models on your data and machine."
    )
    subparsers = parser.add_subparsers(dest="command", title="Commands", metavar="COMMAND")

    def add_command(name: str, help_text: str, usage_arguments: str = "") -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name, help=help_text, description=help_text, usage=f"%(prog)s {usage_arguments}[OPTIONS]"
        )

    _configure_run_parser(add_command("run", "Measure size, speed and accuracy, and write a report."))
    _configure_study_parser(add_command("study", "Run a built-in experiment, and write its report.", "NAME "))
    add_command("list", "Show the models, datasets and studies.")
    _configure_report_parser(add_command("report", "Regenerate a report from stored results.", "RUN [RUN ...] "))
    _configure_compare_parser(add_command("compare", "Compare two runs. Exits 1 on a regression.", "BASE NEW "))
    _configure_check_parser(
        add_command("check", "Compare the working tree with a commit. Exits 1 on a regression.", "--base COMMIT ")
    )
    _configure_history_parser(
        add_command("history", "Benchmark a range of commits, and list those that changed speed.", "FIRST..LAST ")
    )
    _configure_predict_parser(
        add_command("predict", "Predict on new images or rows with a run's model.", "RUN INPUT --out FILE ")
    )
    _configure_cache_parser(add_command("cache", "Show the location and size of the dataset cache."))
    return parser


def _configure_run_parser(parser: argparse.ArgumentParser) -> None:
    _add_config_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="List the trials and exit.")
    _add_run_options(parser, "run", show_defaults=True)
    parser.epilog = _format_recipe_help()


def _configure_study_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="A study from `list`.")
    _add_run_options(parser, "study", show_defaults=False)  # Each study has its own defaults.


def _configure_report_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="One or more run directories to include in the report."
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE.html", help="The output file. By default in the first run's directory."
    )


def _configure_compare_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="BASE", help="The earlier run's directory.")
    parser.add_argument("new", type=Path, metavar="NEW", help="The later run's directory.")
    _add_verdict_options(parser)


def _configure_check_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", required=True, metavar="COMMIT", help="The commit to compare with, such as main.")
    _add_verdict_options(parser)
    _add_config_option(parser)
    _add_run_options(parser, "check", show_defaults=True)


def _configure_history_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "commits", metavar="FIRST..LAST", help="Each commit is timed against FIRST. A merge counts as one commit."
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="The output directory for the report and its table. By default in reports/.",
    )
    _add_threshold_option(parser, default_percent=1)
    _add_config_option(parser)
    _add_run_options(parser, "history", show_defaults=True)


def _add_verdict_options(parser: argparse.ArgumentParser) -> None:
    _add_threshold_option(parser, default_percent=5)
    parser.add_argument(
        "--strict", action="store_true", help="Also exit 1 if a result is inconclusive or was not compared."
    )
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="Also write the table for a pull request.")


def _add_threshold_option(parser: argparse.ArgumentParser, default_percent: int) -> None:
    accepted_formats = f"{default_percent}%%, {default_percent} or {default_percent / 100}"
    text = (
        f"The increase in time or size that counts as a regression: {accepted_formats}. Default: {default_percent}%%."
    )
    parser.add_argument("--threshold", default=f"{default_percent}%", metavar="PERCENT", help=text)


def _add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="A TOML file with any of the options below.")


def _configure_predict_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="The run's directory.")
    parser.add_argument("source", type=Path, metavar="INPUT", help="An image, a directory of images, or a table.")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="The CSV, Parquet or xlsx file to write."
    )
    parser.add_argument("--model", metavar="NAME", help="The model to use, if the run has several.")
    device = replace(OPTIONS["device"], help="The device on which to predict. auto selects a GPU if one is available.")
    parser.add_argument(device.flag, **_build_argument_kwargs(device, show_default=True), default=device.default)
    for option in COMMAND_OPTIONS["predict"].values():
        parser.add_argument(option.flag, **_build_argument_kwargs(option, show_default=False))


def _configure_cache_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="Remove all cached data that is not in use by a run.")


def _add_run_options(parser: argparse.ArgumentParser, command: str, show_defaults: bool) -> None:
    """Add the options of `command`. Values stay strings and default to None, to be validated with the TOML config."""
    parser.add_argument("--quiet", action="store_true", help="Suppress progress output.")
    groups = {}
    for option in COMMAND_OPTIONS[command].values():
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        groups[option.group].add_argument(option.flag, **_build_argument_kwargs(option, show_defaults), default=None)


def _build_argument_kwargs(option: FieldSpec, show_default: bool) -> Any:
    """Return the keyword arguments of `add_argument` for `option`."""
    sentences = [option.help]
    if option.choices and option.metavar:
        sentences.append(f"Choices: {', '.join(option.choices)}.")
    if show_default and option.default:
        sentences.append(f"Default: {format_cli_value(option.default)}.")
    text = " ".join(sentences).replace("%", "%%")
    if option.value_type is bool:
        return {"action": "store_true", "help": text}
    return {
        "action": "append" if option.value_type is dict or option.repeatable else "store",
        "metavar": option.metavar or "|".join(option.choices) or "VALUE",
        "help": text,
    }


def _format_recipe_help() -> str:
    width = max(shutil.get_terminal_size().columns - 2, 2 * _HELP_COLUMN)
    lines = ["Recipe fields, for --set:"]
    for name, field in RECIPE_FIELDS.items():
        label = f"  {name}".ljust(_HELP_COLUMN)
        text = f"{field.help} Accepts {field.expected_description}."
        lines += textwrap.wrap(text, width, initial_indent=label, subsequent_indent=" " * _HELP_COLUMN)
    return "\n".join(lines)
