"""Load prediction inputs from a file, a directory or a Python object."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from bench.data.arrays import collect_inputs_and_targets, is_npz, is_torch_dataset, read_npz, to_dataframe, to_numpy
from bench.data.images.directories import iter_image_files
from bench.data.images.pixels import ImageItem, convert_to_uint8, resolve_inference_range, to_image_items
from bench.data.images.sources import count_parquet_rows, find_image_shards, iter_encoded_images
from bench.data.names import is_table_file
from bench.data.tabular.cells import TableReader
from bench.data.tabular.readers import RawTable, convert_frame_to_raw_table, read_raw_table
from bench.data.tabular.values import parse_new_rows
from bench.data.tabular.writing import read_pixels
from bench.errors import BadInputError, DataWarning, format_truncated_list
from bench.storage.checkpoints import CategoricalFeature, Feature, NumericFeature
from bench.storage.data_info import Column, ColumnType, DataInfo, ParsingConventions


class ImageInputs(NamedTuple):
    id_frame: pd.DataFrame  # The file name, row number or id of each image.
    items: Iterable[ImageItem]
    source_name: str  # Identifies the source in error messages.


def load_table_inputs(
    source: object, data_info: DataInfo, features: Sequence[Feature], conventions: ParsingConventions
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the id columns and the parsed rows of `source`. `features` contains the features of all folds."""
    reader = _create_table_reader(source, data_info, conventions)
    training_categories: dict[str, set[str]] = {}
    for feature in features:
        if isinstance(feature, CategoricalFeature):
            training_categories.setdefault(feature.name, set()).update(
                feature.categories, filter(None, feature.effects)
            )
    magnitudes = {
        feature.name: abs(feature.centre) + feature.spread
        for feature in features
        if isinstance(feature, NumericFeature)
    }
    columns = [_fill_missing_magnitude(column, magnitudes) for column in data_info.columns]
    rows = parse_new_rows(
        reader, columns, training_categories, same_delimiter=data_info.delimiter in (None, reader.raw_table.delimiter)
    )
    id_frame = _build_id_frame(source, reader.raw_table, data_info)
    for message in filter(
        None,
        (
            _format_unseen_category_warning(reader, rows, training_categories),
            _format_empty_row_warning(reader.raw_table, rows),
            _format_blank_row_warning(id_frame),
        ),
    ):
        warnings.warn(message, DataWarning, stacklevel=2)
    return id_frame, rows


def _format_empty_row_warning(raw_table: RawTable, rows: pd.DataFrame) -> str:
    lines = raw_table.frame.index[rows.isna().all(axis=1).to_numpy()].astype(str).tolist()
    return (
        f"These rows have no value that the model uses: {raw_table.format_location(format_truncated_list(lines, 5))}."
        if lines
        else ""
    )


def _format_blank_row_warning(id_frame: pd.DataFrame) -> str:
    has_skipped_rows = (
        "row" in id_frame and id_frame["row"].dtype.kind == "i" and id_frame["row"].iloc[-1] > len(id_frame)
    )
    return "Blank rows get no prediction, but are counted in the `row` column." if has_skipped_rows else ""


def _format_unseen_category_warning(
    reader: TableReader, rows: pd.DataFrame, training_categories: dict[str, set[str]]
) -> str:
    descriptions = []
    for name, values in rows.select_dtypes("category").items():
        if (is_unseen := (values.notna() & ~values.isin(training_categories.get(name, ()))).to_numpy()).any():
            example = reader.get_column(reader.raw_table.require_column(name)).format_example(is_unseen)
            descriptions.append(f"{is_unseen.sum():,} in {name} ({example})")
    return (
        f"Some cells contain a category that is not in the training data: {format_truncated_list(descriptions, 5)}."
        if descriptions
        else ""
    )


def _fill_missing_magnitude(column: Column, magnitudes: dict[str, float]) -> Column:
    """Set `column.largest` from `magnitudes` if the run did not store it."""
    return column if column.largest is not None else replace(column, largest=magnitudes.get(column.name))


def _create_table_reader(source: object, data_info: DataInfo, conventions: ParsingConventions) -> TableReader:
    path = _resolve_source_path(source)
    feature_names = [column.name for column in data_info.columns if column.is_feature]
    if path and not is_npz(path):
        raw_table = read_raw_table(path, feature_names, conventions.encoding or data_info.encoding)
    else:
        raw_table = _convert_samples_to_raw_table(_extract_samples(source), data_info, feature_names)
    return TableReader(raw_table, conventions)


def _build_id_frame(source: object, raw_table: RawTable, data_info: DataInfo) -> pd.DataFrame:
    """Return the first id column (or the row numbers) and the group column, with the index of a DataFrame `source`."""
    id_columns = [
        column.name
        for column in data_info.columns
        if column.kind is ColumnType.ID and raw_table.find_column(column.name)
    ]
    row_id_columns = [name for name in id_columns if name != data_info.split.column][:1]
    id_frame = pd.DataFrame(index=range(len(raw_table.frame)))
    if not row_id_columns:
        id_frame["row"] = id_frame.index + 1 if raw_table.row_numbers is None else raw_table.row_numbers
    for name in map(
        raw_table.require_column, row_id_columns + [name for name in id_columns if name == data_info.split.column]
    ):
        id_frame[name] = raw_table.frame[name].array
    return id_frame.set_axis(source.index) if isinstance(source, pd.DataFrame) else id_frame


def _convert_samples_to_raw_table(samples: Any, data_info: DataInfo, feature_names: list[str]) -> RawTable:
    if isinstance(samples, dict) and all(map(np.ndim, samples.values())):
        samples = pd.DataFrame(samples)
    if isinstance(samples, pd.Series | dict):
        samples = [dict(samples)]
    if isinstance(samples, list) and samples and isinstance(samples[0], dict):
        samples = pd.DataFrame(samples)
    if isinstance(samples, pd.DataFrame):
        return convert_frame_to_raw_table(samples, Path("The DataFrame"))
    frame = to_dataframe(samples)
    all_names = [column.name for column in data_info.columns]
    if np.ndim(samples) == 1 and len(all_names) > 1:
        frame = frame.T.infer_objects()
    matching_names = next(
        (matching_names for matching_names in (all_names, feature_names) if len(matching_names) == frame.shape[1]), None
    )
    if matching_names is None:
        expected = f"the {len(all_names)} columns {format_truncated_list(all_names, 40)}"
        if len(feature_names) != len(all_names):
            expected += f", or the {len(feature_names)} feature columns {format_truncated_list(feature_names, 40)}"
        raise BadInputError(f"The array passed as `source` has {frame.shape[1]} columns; expected {expected}.")
    return convert_frame_to_raw_table(frame.set_axis(matching_names, axis=1), Path("The array"))


def load_image_inputs(source: object, data_info: DataInfo, conventions: ParsingConventions) -> ImageInputs:
    path = _resolve_source_path(source)
    if data_info.pixel_shape and (isinstance(source, pd.DataFrame) or (path and is_table_file(path))):
        reader = _create_table_reader(source, data_info, conventions)
        pixels = read_pixels(
            reader, [column.name for column in data_info.columns if column.is_feature], data_info.pixel_shape
        )
        items = to_image_items(list(pixels))
        value_range = resolve_inference_range(items, data_info.value_range)
        images = ImageInputs(
            _build_id_frame(source, reader.raw_table, data_info),
            convert_to_uint8(items, value_range),
            "The table",
        )
    elif path and not is_npz(path):
        resolve_inference_range([], data_info.value_range)
        images = _list_image_inputs(path)
    else:
        items = to_image_items(_ensure_image_batch(_extract_samples(source), data_info))
        value_range = resolve_inference_range(items, data_info.value_range)
        files = [str(item) for item in items if isinstance(item, Path)]
        id_frame = pd.DataFrame({"file": files}) if len(files) == len(items) else _build_row_number_frame(len(items))
        images = ImageInputs(id_frame, convert_to_uint8(items, value_range), "The input")
    if images.id_frame.empty:
        raise BadInputError(f"{images.source_name} contains no images; expected at least 1 image to predict.")
    return images


def _ensure_image_batch(samples: Any, data_info: DataInfo) -> Any:
    """Wrap a single image in a list, and return a batch of images unchanged."""
    if isinstance(samples, Image.Image | bytes):
        return [samples]
    if not isinstance(samples, np.ndarray | list | tuple):
        raise BadInputError(
            f"Expected images as `source`; got {type(samples).__name__}. "
            "Pass files, PIL images, bytes, arrays, tensors or a Dataset."
        )
    if not isinstance(samples, np.ndarray) or samples.dtype.kind in "OU" or samples.ndim > 3:
        return samples
    channels, *size = data_info.input_shape
    if samples.ndim == 2 and list(samples.shape) != size and samples.shape[1] == np.prod(data_info.input_shape):
        raise BadInputError(
            f"`source` contains flattened images of shape {samples.shape}; expected shape "
            f"{(len(samples), *data_info.input_shape)}. Reshape each image to {channels} x {size[0]} x {size[1]}."
        )
    has_channels = samples.shape[-1] in (1, 3, 4) or (channels == 3 and len(samples) == 3)
    return [samples] if samples.ndim < 3 or has_channels else samples


def _extract_samples(source: Any) -> Any:
    if path := _resolve_source_path(source):
        splits = read_npz(path)
        return splits.get("test", next(iter(splits.values()))).inputs
    return collect_inputs_and_targets(source)[0] if is_torch_dataset(source) else to_numpy(source)


def _resolve_source_path(source: object) -> Path | None:
    if not isinstance(source, str | Path):
        return None
    path = Path(source).expanduser()
    if not path.exists():
        raise BadInputError(
            f"The prediction input {path} does not exist. Pass an image, a directory of images, a table or an npz file."
        )
    return path


def _list_image_inputs(source: Path) -> ImageInputs:
    if shards := find_image_shards(source):
        return ImageInputs(
            _build_row_number_frame(sum(map(count_parquet_rows, shards))),
            iter_encoded_images(shards),
            str(source),
        )
    if not source.is_dir():
        return ImageInputs(pd.DataFrame({"file": [source.name]}), [source], str(source))
    paths = list(map(Path, iter_image_files(source)))
    id_frame = pd.DataFrame({"file": [path.relative_to(source).as_posix() for path in paths]})
    return ImageInputs(id_frame, paths, str(source))


def _build_row_number_frame(row_count: int) -> pd.DataFrame:
    return pd.DataFrame({"row": range(1, row_count + 1)})
