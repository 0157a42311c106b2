"""Reading the labels and splits of image files from a table that lists them."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.config.options import Options
from bench.data import names
from bench.data.images.directories import (
    ImageAssignment,
)
from bench.data.names import assign_files_to_splits
from bench.data.tabular.cells import RawColumn, TableReader
from bench.data.tabular.holdout import Holdout
from bench.data.tabular.readers import RawTable, read_raw_table
from bench.data.tabular.table import parse_table
from bench.errors import BadInputError, format_truncated_list
from bench.tasks import CLASSIFICATION

_FILENAME_SAMPLE_ROWS = 200  # The number of rows sampled to detect the file name column.


class LabelTable(NamedTuple):
    assignments: dict[str, ImageAssignment]  # The split and label of each image path, in table row order.
    holdout: Holdout
    target: str
    notes: list[str]


class _ImagePathIndex:
    """An index that resolves a table cell to images by path, by file name, or by file name without extension."""

    def __init__(self, image_paths: list[str]) -> None:
        self.by_name = defaultdict(list)
        for path in image_paths:
            *_, directory, name = map(names.normalize_name, path.rsplit(os.sep, 2))
            for key in (name, name.rpartition(".")[0]):
                self.by_name[key].append(path)
                self.by_name[f"{directory}/{key}"].append(path)

    def find_matches(self, cell: str) -> list[str]:
        parts = cell.replace("\\", "/").split("/")
        keys = (names.normalize_name("/".join(parts[-count:])) for count in (2, 1))
        paths = next((self.by_name[key] for key in keys if key in self.by_name), [])
        for depth in range(3, len(parts) + 1):
            paths = [path for path in paths if Path(path).parts[-depth:] == tuple(parts[-depth:])] or paths
        return paths

    def find_filename_column(self, raw_table: RawTable) -> str | None:
        sample_reader = TableReader(replace(raw_table, frame=raw_table.frame[:_FILENAME_SAMPLE_ROWS]))
        counts = {
            name: sum(map(bool, map(self.find_matches, sample_reader.get_column(name).factorized[1])))
            for name in raw_table.frame
        }
        best_column = max(counts, key=lambda name: (counts[name], not name.startswith("Unnamed")))
        return best_column if 2 * counts[best_column] > len(sample_reader.raw_table.frame) else None


def read_label_table(
    root: Path, tables: list[Path], assignments: dict[str, ImageAssignment], options: Options
) -> LabelTable | None:
    """Read the image labels from `tables`. Return None if no table has both a file name and a label column."""
    path_index = _ImagePathIndex(list(assignments))
    raw_tables = {}
    errors = []
    for path in tables:
        try:
            raw_table = read_raw_table(path, [], options.encoding)
        except BadInputError as error:  # The table may be unrelated to the images.
            errors.append(error)
            continue
        if (filename_column := path_index.find_filename_column(raw_table)) and _find_label_column(
            raw_table, filename_column, options
        ):
            raw_tables[path] = raw_table
    if not raw_tables:
        if errors and None in (assignment.label for assignment in assignments.values() if assignment.split == "train"):
            raise errors[0]
        return None
    paths = assign_files_to_splits(root, list(raw_tables))
    return _build_label_table(
        {split: raw_tables[path] for split, path in paths.items()}, path_index, assignments, options
    )


def _find_label_column(raw_table: RawTable, filename_column: str, options: Options) -> str | None:
    if options.target:
        return raw_table.find_column(options.target)
    reserved_columns = (filename_column, _find_split_column(raw_table))
    candidates = [name for name in raw_table.frame if name not in reserved_columns and "Unnamed" not in name]
    label_columns = [name for name in candidates if names.is_label_name(name) or names.normalize_name(name) == "target"]
    if len(label_columns) == 1 or len(candidates) == 1:
        return (label_columns or candidates)[0]
    if candidates and names.infer_split_name(raw_table.path.stem) != "test":
        raise BadInputError(
            f"{raw_table.path} has {len(label_columns) or len(candidates)} candidate label columns; expected 1. "
            "Specify the label column with --target: "
            f"{format_truncated_list(candidates, 40)}."
        )
    return None


def _find_split_column(raw_table: RawTable) -> str | None:
    for name in raw_table.frame:
        unique_strings = TableReader(raw_table).get_column(name).factorized[1]
        if (
            len(unique_strings) <= 3
            and "train" in (splits := set(map(names.infer_split_name, unique_strings)))
            and None not in splits
        ):
            return str(name)
    return None


def _build_label_table(
    raw_tables: dict[str, RawTable],
    path_index: _ImagePathIndex,
    assignments: dict[str, ImageAssignment],
    options: Options,
) -> LabelTable:
    first_table = next(iter(raw_tables.values()))
    filename_column = str(path_index.find_filename_column(first_table))
    if path_index.find_matches(filename_column):
        raise BadInputError(
            f"{first_table.path} has no header: expected column names in the first row; got the image file name "
            f"{filename_column[:200]!r}. Add a first line such as file,label."
        )
    target = str(_find_label_column(first_table, filename_column, options))
    options = replace(options, target=target, task=CLASSIFICATION.name)
    table = parse_table(raw_tables, options, excluded_columns=[filename_column, _find_split_column(first_table) or ""])
    labels = iter(np.array(table.target.classes, object)[table.targets])
    table_assignments: dict[str, ImageAssignment] = {}
    for split, reader in zip(raw_tables, table.readers, strict=True):
        column_values = reader.get_column(str(path_index.find_filename_column(reader.raw_table)))
        for row, (name, row_split) in enumerate(
            zip(_get_column_strings(column_values), _get_row_splits(reader), strict=True)
        ):
            matching = path_index.find_matches(name)
            matching = [path for path in matching if assignments[path].split == (row_split or split)] or matching
            if len(matching) != 1 or matching[0] in table_assignments:
                reason = (
                    "is listed twice; expected 1 row per image"
                    if len(matching) == 1
                    else f"matches {len(matching) or 'no'} images; expected exactly 1"
                )
                raise column_values.make_cell_error(
                    np.arange(len(column_values.series)) == row, f"{reason}. Correct or remove that line"
                )
            inferred_split = split if split != "train" else assignments[matching[0]].split
            table_assignments[matching[0]] = ImageAssignment(row_split or inferred_split, next(labels))
    sources = ", ".join(raw_table.path.name for raw_table in raw_tables.values())
    return LabelTable(
        table_assignments, table.holdout, target, [f"The labels are from the column {target} of {sources}."]
    )


def _get_column_strings(column_values: RawColumn) -> list[str]:
    codes, unique_strings = column_values.factorized
    return unique_strings.to_numpy(object)[codes].tolist()


def _get_row_splits(reader: TableReader) -> list[str | None]:
    column = _find_split_column(reader.raw_table)
    if column is None:
        return [None] * len(reader.raw_table.frame)
    codes, unique_strings = reader.get_column(column).factorized
    return np.array(list(map(names.infer_split_name, unique_strings)), object)[codes].tolist()
