"""A parsed table: its target, its schema after --ignore and --column, its values and its split."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bench.config.options import COLUMN_TYPES, Options
from bench.config.specs import SplitStrategy
from bench.data import names
from bench.data.splits import encode_split_names
from bench.data.tabular.cells import RawColumn, TableReader
from bench.data.tabular.holdout import Holdout, create_requested_holdout, find_split_candidates, select_detected_holdout
from bench.data.tabular.readers import RawTable
from bench.data.tabular.schema import (
    TargetColumn,
    build_column_schema,
    infer_column,
    parse_held_out_targets,
    parse_target,
)
from bench.data.tabular.values import ColumnValues, SummaryRowDetector, parse_feature_values
from bench.errors import BadInputError, format_truncated_list
from bench.storage.data_info import Column, ColumnType, DataInfo, DatasetType, ParsingConventions

_TARGET_SAMPLE_CELLS = 2_000_000
_SAMPLE_ROW_RANGE = (2000, 20_000)


def parse_column_overrides(raw_table: RawTable, options: Options, target: str) -> dict[str, ColumnType]:
    column_types = dict(_parse_column_option(raw_table, options))
    for argument in options.ignore:
        for name in [argument] if raw_table.find_column(argument) else filter(str.strip, argument.split(",")):
            column_types[raw_table.require_column(name.strip(), "It was passed to --ignore.")] = ColumnType.IGNORED
    if target in column_types:
        flag = "--ignore" if column_types[target] is ColumnType.IGNORED else "--column"
        raise BadInputError(
            f"{target} is the target, so it cannot be passed to {flag}, which expects feature columns. "
            "Use --task to set its type."
        )
    return column_types


def _parse_column_option(raw_table: RawTable, options: Options) -> Iterator[tuple[str, ColumnType]]:
    for argument in options.column:
        for item in [argument] if raw_table.find_column(argument.rpartition("=")[0]) else argument.split(","):
            name, _, type_name = (part.strip() for part in item.rpartition("="))
            if not name or type_name.lower() not in COLUMN_TYPES:
                raise BadInputError(f"--column expects NAME={'|'.join(COLUMN_TYPES)}; got {item!r}.")
            yield raw_table.require_column(name, "It was passed to --column."), ColumnType(type_name.lower())


@dataclass(frozen=True)
class ParsedTable:
    readers: list[TableReader]  # The first reader is for the training file.
    target: TargetColumn  # The target of the training file.
    targets: np.ndarray  # The target values of all files.
    provided_splits: np.ndarray  # For each row, the index in `Split` of the split that its file provides.
    columns: list[Column]
    # The features of the training file, sorted by name so that the column order in the file has no effect.
    features: pd.DataFrame
    holdout: Holdout
    sample_indices: np.ndarray  # The indices of a sample of the unique training rows, ordered by row hash.

    def build_data_info(self, name: str) -> DataInfo:
        """Return the `DataInfo` of this table, with an empty `input_shape`."""
        target = self.target
        return DataInfo(
            name,
            DatasetType.TABLE,
            target.task,
            input_shape=[],
            outputs=len(target.classes) if target.task.has_classes else 1,
            classes=target.classes,
            target=target.column.name,
            log_target=target.is_log_transformed,
            split=self.holdout.rule,
            notes=[*target.notes, *(note for reader in self.readers for note in reader.raw_table.notes)],
            caveats=self.holdout.caveats,
            columns=self.columns,
            encoding=self.readers[0].user_conventions.encoding,
            delimiter=self.readers[0].raw_table.delimiter,
        )


def get_conventions(options: Options) -> ParsingConventions:
    return ParsingConventions(options.encoding, options.decimal, options.date_order)


def resolve_target_column(raw_table: RawTable, options: Options) -> str:
    if not options.target:
        columns = format_truncated_list(list(raw_table.frame.columns), 40)
        raise BadInputError(f"{raw_table.path} is a table: specify the column to predict with --target ({columns}).")
    return raw_table.require_column(options.target)


def parse_table(
    raw_tables: dict[str, RawTable], options: Options, excluded_columns: Collection[str] = ()
) -> ParsedTable:
    """Infer the schema, target and split of `raw_tables`, which is keyed by split with the training split first.

    The columns in `excluded_columns` are not parsed; the caller handles them.
    """
    readers = [TableReader(raw_table, get_conventions(options)) for raw_table in raw_tables.values()]
    reader = readers[0]
    raw_table = reader.raw_table
    target_name = resolve_target_column(raw_table, options)
    totals = SummaryRowDetector(raw_table)
    totals.check_last_row_label()
    target = parse_target(reader.get_column(target_name), options.task, options.log_target)
    type_overrides = parse_column_overrides(raw_table, options, target_name)
    input_names = [name for name in raw_table.frame.columns if name != target_name and name not in excluded_columns]
    columns, values, date_columns = _parse_columns(reader, input_names, type_overrides)
    _check_summary_rows(totals, target, columns, values)

    values = {name: values[name] for name in sorted(values, key=names.normalize_name)}
    with_target = pd.DataFrame(values | {target_name: target.values}, copy=False)
    sample_indices = _sample_unique_rows(with_target)
    if options.split:
        holdout = create_requested_holdout(readers, options.split)
    else:
        holdout = select_detected_holdout(
            readers, find_split_candidates(with_target, date_columns, sample_indices, target_name)
        )
    if holdout.rule.kind is SplitStrategy.GROUP and holdout.rule.column not in type_overrides:
        columns = [_mark_as_group_id(column) if column.name == holdout.rule.column else column for column in columns]

    targets = [target.values]
    targets += [
        parse_held_out_targets(split_reader.get_column(split_reader.raw_table.require_column(target_name)), target)
        for split_reader in readers[1:]
    ]
    provided_splits = np.repeat(encode_split_names(raw_tables), list(map(len, targets)))
    feature_names = {column.name for column in columns if column.is_feature}
    features = with_target[[name for name in values if name in feature_names]]
    return ParsedTable(
        readers, target, np.concatenate(targets), provided_splits, columns, features, holdout, sample_indices
    )


def _parse_columns(
    reader: TableReader, input_names: Iterable[str], type_overrides: dict[str, ColumnType]
) -> tuple[list[Column], dict[str, ColumnValues], set[str]]:
    """Return the schemas, the values of the columns used for split detection, and the names of the date columns."""
    columns = []
    values = {}
    date_columns = set()
    for name in input_names:
        raw_column = reader.get_column(name)
        column_type = type_overrides.get(name)
        column = _resolve_column_schema(raw_column, column_type)
        if column.is_feature:
            values[name] = parse_feature_values(raw_column, column)
        # An id column with a timestamp name may count time steps, so keep its values for split detection.
        elif column.kind is ColumnType.ID and names.is_row_timestamp_name(name):
            values[name] = raw_column.numbers.values
        if column.kind is ColumnType.DATE:
            date_columns.add(name)
        columns.append(
            Column(name, column_type, column.missing, "excluded") if column_type is ColumnType.IGNORED else column
        )
    decimal = next((column.decimal for column in columns if column.decimal), None)
    date_order = next((column.order for column in columns if column.order), None)
    return [_apply_table_conventions(column, decimal, date_order) for column in columns], values, date_columns


def _resolve_column_schema(raw_column: RawColumn, column_type: ColumnType | None) -> Column:
    if column_type is None:
        return infer_column(raw_column)
    if column_type is not ColumnType.IGNORED:
        return build_column_schema(raw_column, column_type)
    # Parse an ignored column for split detection: an ignored patient id still defines groups of rows.
    with suppress(BadInputError):
        return infer_column(raw_column)
    return Column(raw_column.name, column_type, 0)


def _apply_table_conventions(column: Column, decimal: str | None, date_order: str | None) -> Column:
    """Fill in an unset decimal separator or date order of `column` from the table, because new rows may need it."""
    if column.kind is ColumnType.NUMBER:
        return replace(column, decimal=column.decimal or decimal)
    return replace(column, order=column.order or date_order) if column.kind is ColumnType.DATE else column


def _mark_as_group_id(column: Column) -> Column:
    return Column(column.name, ColumnType.ID, column.missing, "excluded: new groups have unseen values")


def _check_summary_rows(
    totals: SummaryRowDetector, target: TargetColumn, columns: list[Column], values: dict[str, ColumnValues]
) -> None:
    if not target.task.has_classes:
        totals.add_column(np.exp(target.values) if target.is_log_transformed else target.values)
    for column in columns:
        if column.kind is ColumnType.NUMBER:
            totals.add_column(np.asarray(values[column.name]))
    totals.check_values()


def _sample_unique_rows(frame: pd.DataFrame) -> np.ndarray:
    sample_size = int(np.clip(_TARGET_SAMPLE_CELLS // frame.shape[1], *_SAMPLE_ROW_RANGE))
    return np.unique(hash_rows(frame), return_index=True)[1][:sample_size]


def hash_rows(frame: pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(frame, index=False).to_numpy()
