"""The dataset summary, and the sections on the data, recipes, hardware and library versions."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict

from bench.analysis.frames import Run
from bench.analysis.scores import TrialGroup
from bench.config.specs import SplitStrategy
from bench.errors import format_truncated_list
from bench.reporting.formatting import format_dataset_label, pluralize
from bench.reporting.overview import Section
from bench.storage.data_info import Column, DataInfo, DatasetType
from bench.storage.figures import Cell, Row, Table
from bench.storage.records import ModelStats
from bench.tasks import UNLABELED

_MAX_LISTED_CLASSES = 10
_MAX_LISTED_COLUMNS = 30
_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}

_Metadata = Mapping[str, object]
_MAX_METADATA_COLUMNS = 5
_MERGED_FACTORS_NOTE = (
    "Whitening and low-rank factors are linear, so they are merged into the full-size layers after training. "
    "The merged model is the one that is scored and saved."
)


def summarize_dataset(info: DataInfo) -> list[str]:
    """Return the lines of the dataset summary."""
    lines = [f"{info.name}: {_describe_task(info)}.", _describe_splits(info), describe_missing_values(info)]
    lines += [*_describe_columns(info.columns), *info.notes]
    if info.test_copies and not info.repeats_are_samples:
        lines.append(f"{info.test_copies:,} test samples are identical to one in training or validation.")
    return list(filter(None, lines))


def format_split_method(info: DataInfo) -> str:
    column = info.split.column
    methods = {
        SplitStrategy.RANDOM: "at random",
        SplitStrategy.GROUP: f"by {column}",
        SplitStrategy.TIME: f"by time ({column})",
    }
    return methods[info.split.kind]


def format_input_shape(info: DataInfo) -> str:
    return " x ".join(map(str, info.input_shape))


def describe_missing_values(info: DataInfo, brief: bool = False) -> str:
    """Describe the missing values in the feature columns and how they were handled. Return "" if there are none."""
    columns = [column for column in info.columns if column.is_feature and column.missing]
    if not columns:
        return ""
    prefix = f"{pluralize(len(columns), 'column')} {'has' if len(columns) == 1 else 'have'} missing values"
    if brief:
        return f"{prefix}, which were imputed or marked; no row was dropped."
    return (
        f"{prefix}, {sum(column.missing for column in columns):,} in total. No row was dropped for them. "
        "A missing number or date is imputed with the training median and flagged by an indicator feature; "
        "a missing category is encoded as a separate category."
    )


def _describe_task(info: DataInfo) -> str:
    if not info.task.has_classes:
        return f"{info.task.name} on {'the logarithm of ' if info.log_target else ''}{info.target or 'y'}"
    target_clause = f" of {info.target}" if info.target else ""
    class_count_text = f"{info.outputs} {'imbalanced ' if info.imbalanced else ''}classes"
    class_names = f" ({format_truncated_list(info.classes, _MAX_LISTED_CLASSES)})" if info.classes else ""
    return f"{info.task.name}{target_clause} into {class_count_text}{class_names}"


def _describe_splits(info: DataInfo) -> str:
    if not info.counts:
        return "The dataset was not loaded."
    parts = []
    for name, count in info.counts.items():
        group_clause = f" ({info.group_counts[name]:,} groups)" if info.group_counts else ""
        parts.append(f"{count:,} {_SPLIT_NAMES[name]}{group_clause}")
    fold_clause = f" in the first of {info.folds} folds" if info.folds else ""
    split_sizes = f"{'Rows' if info.columns else 'Samples'}: {', '.join(parts)}{fold_clause}."
    if len(info.given_splits) == 2:
        return f"{split_sizes} The splits are predefined."
    method = f"Split {format_split_method(info)}"
    if info.given_splits:
        method = (
            f"The {_SPLIT_NAMES[info.given_splits[0]]} split is predefined; the rest is split "
            f"{format_split_method(info)}"
        )
    reason = f", as {info.split.reason}; --split random overrides that" if info.split.reason else ""
    return f"{split_sizes} {method}{reason}."


def _describe_columns(columns: list[Column]) -> list[str]:
    lines = []
    if excluded := [f"{column.name} ({column.kind})" for column in columns if not column.is_feature]:
        lines.append(f"Excluded columns: {format_truncated_list(excluded, _MAX_LISTED_COLUMNS)}.")
    names_by_inference = defaultdict(list)
    for column in columns:
        if column.guessed:
            names_by_inference[f"read as a {column.kind}; {column.remark}"].append(column.name)
    inference_lines = [
        f"{format_truncated_list(names, _MAX_LISTED_COLUMNS)}: {inference}."
        for inference, names in names_by_inference.items()
    ]
    if len(inference_lines) > _MAX_LISTED_COLUMNS:
        inference_lines[_MAX_LISTED_COLUMNS:] = [
            f"The report has {len(inference_lines) - _MAX_LISTED_COLUMNS:,} more such columns."
        ]
    if inference_lines:
        inference_lines.append("To correct a column, add --column NAME=number|category|date or --ignore NAME.")
    return lines + inference_lines


def build_data_section(datasets: list[DataInfo]) -> Section:
    section = Section("Data")
    for info in datasets:
        if info.kind is DatasetType.VECTORS:  # Synthetic data is described in the study's setup.
            continue
        description = _describe_dataset_details(info)
        section.text += description if len(datasets) == 1 else [" ".join(description)]
        rows = [_make_column_row(column) for column in info.columns]
        section.collapsed.append(Table.from_rows(f"Column types of {format_dataset_label(info)}", rows))
    return section


def _describe_dataset_details(info: DataInfo) -> list[str]:
    if info.task == UNLABELED:
        return [f"No dataset: {info.name}. A training step's loss is the mean square of the outputs."]
    shape = format_input_shape(info)
    if not info.counts:
        return [f"No data was loaded. Size and speed are for inputs of {shape}, the shape of those in {info.name}."]
    sentences = [f"The columns are encoded as {shape} features." if info.columns else f"The inputs are {shape}."]
    if info.credit:
        sentences.append(f"Credit: {info.credit}.")
    if info.fingerprint:
        sentences.append(f"Runs on the same data and split share the fingerprint {info.fingerprint}.")
    return [*summarize_dataset(info), " ".join(sentences)]


def _make_column_row(column: Column) -> Row:
    missing_cell = Cell(str(column.missing), column.missing)
    return {"Column": column.name, "Read as": column.kind, "Missing values": missing_cell, "Note": column.remark}


def build_methodology_section(runs: dict[str, Run], groups: list[TrialGroup], model_stats: list[ModelStats]) -> Section:
    text = [f"{stats.model}: {stats.note}" for stats in model_stats if stats.note]
    text += [f"{stats.model} is altered: {stats.altered}." for stats in model_stats if stats.altered]
    notes = []
    recipes: dict[str, _Metadata] = {}
    for group in groups:
        record = (group.trials or group.records)[0]
        if record.arguments:
            values = ", ".join(f"{name}={_format_metadata_value(value)}" for name, value in record.arguments.items())
            text.append(f"{group.label} ran with {values}.")
        if record.recipe is None:
            continue
        if not record.recipe.epochs:
            text.append(f"{group.label} was evaluated without training.")
            continue
        execution = {"effective mode": record.mode, "dtype": record.dtype, "hardware": record.hardware}
        recipes[group.label] = {"source": record.recipe_source or None} | asdict(record.recipe) | execution
        if record.recipe.rank or record.recipe.inputs == "whiten":
            notes = [_MERGED_FACTORS_NOTE]
        text += [f"{group.label}: {note}" for trial in group.records for note in trial.notes]
    environments = {name or "Value": _collect_environment_metadata(run) for name, run in runs.items()}
    tables = [
        *_build_metadata_tables("Recipes", "Field", recipes),
        *_build_metadata_tables("Machine and versions", "Property", environments),
    ]
    return Section(
        "Recipes and machine" if recipes else "Machine", list(dict.fromkeys(text)), collapsed=tables, notes=notes
    )


def _collect_environment_metadata(run: Run) -> _Metadata:
    metadata = asdict(run.results.environment)
    versions = metadata.pop("versions")
    metadata = {name.replace("_", " "): value for name, value in metadata.items()}
    return metadata | {"started": run.results.created} | versions


def _build_metadata_tables(title: str, heading: str, columns: dict[str, _Metadata]) -> list[Table]:
    """Split `columns` into tables of at most `_MAX_METADATA_COLUMNS` columns, so that each fits a printed page."""
    chunks = list(itertools.batched(columns.items(), _MAX_METADATA_COLUMNS))
    return [
        _build_metadata_table(
            f"{title}, {page_number} of {len(chunks)}" if len(chunks) > 1 else title, heading, dict(chunk)
        )
        for page_number, chunk in enumerate(chunks, 1)
    ]


def _build_metadata_table(title: str, heading: str, columns: dict[str, _Metadata]) -> Table:
    """Return a table with one row for each key in any of `columns`."""
    rows: dict[str, Row] = {}
    for label, metadata in columns.items():
        for name, value in metadata.items():
            rows.setdefault(name, {heading: name})[label] = _format_metadata_value(value)
    return Table.from_rows(title, list(rows.values()))


def _format_metadata_value(value: object) -> str:
    if value is None:
        return "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
