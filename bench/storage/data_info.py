"""The stored description of a dataset, including the schema of a table."""

from dataclasses import dataclass, field
from enum import StrEnum

from bench.config.specs import SplitRule
from bench.storage.serialization import StoredTask
from bench.tasks import BALANCED_ACCURACY, Metric


class ColumnType(StrEnum):
    NUMBER = "number"
    DATE = "date"
    TIME = "time"  # Time of day or duration, in hours.
    CATEGORY = "category"
    ID = "id"
    CONSTANT = "constant"
    TEXT = "text"
    IGNORED = "ignored"


@dataclass(frozen=True)
class Column:
    """The schema of one column.

    A field is None if it does not apply to the column type, or if the release that wrote the run did not store it.
    """

    name: str
    kind: ColumnType
    missing: int
    remark: str = ""  # A human-readable note on how the column was read. It is never parsed.
    guessed: bool = False  # Whether `remark` describes an inference that the user may need to correct.
    decimal: str | None = None  # The decimal separator, "point" or "comma", for ambiguous numbers in new rows.
    order: str | None = None  # The date order, "day-first" or "month-first", for ambiguous dates in new rows.
    unreadable: int = 0  # Number of non-empty values that failed to parse and are treated as missing.
    gap_words: list[str] | None = None  # The strings that failed to parse (`na_values`).
    unit: str | None = None  # The unit of a numeric column; empty if its numbers have no unit.
    largest: float | None = None  # Maximum absolute value; distinguishes fractions from percentages.
    has_time: bool = False  # Whether the time of day of a date is a model input.
    from_numbers: bool = False  # Whether the dates are stored as numbers in the file.
    levels: int | None = None  # Number of distinct categories in the file.
    # Case-sensitive categories. If None, all single-letter categories are case-sensitive.
    cased: list[str] | None = None

    @property
    def is_feature(self) -> bool:
        return self.kind in (ColumnType.NUMBER, ColumnType.DATE, ColumnType.TIME, ColumnType.CATEGORY)


@dataclass(frozen=True)
class ParsingConventions:
    """Parsing options that cannot always be inferred from the content of a file."""

    encoding: str | None = None  # Character encoding of a non-Unicode file.
    decimal: str | None = None
    date_order: str | None = None


class DatasetType(StrEnum):
    IMAGES = "images"
    TABLE = "table"
    VECTORS = "vectors"  # Feature vectors that are used without preprocessing.
    EXAMPLES = "examples"  # An arbitrary input batch, only for size and speed measurements.


@dataclass(frozen=True)
class DataInfo:
    name: str
    kind: DatasetType
    task: StoredTask
    input_shape: list[int]
    outputs: int  # Number of model outputs.
    fingerprint: str | None = None  # None if the dataset was unavailable.
    classes: list[str] = field(default_factory=list)
    superclasses: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # Sample count per split, for the first fold.
    folds: int | None = None
    mirror: bool = False  # Whether horizontal flips preserve the labels.
    builtin: bool = False
    credit: str = ""
    target: str | None = None
    log_target: bool = False
    imbalanced: bool = False
    rarest: int | None = None  # Index of the minority class in imbalanced binary classification.
    chosen_metric: str | None = None
    split: SplitRule = field(default_factory=SplitRule)
    # Group count per split, if the data is split by group.
    group_counts: dict[str, int] = field(default_factory=dict)
    given_splits: list[str] = field(default_factory=list)  # Held-out splits that the dataset provides.
    # True if the inputs are so discrete that identical rows are distinct samples, not duplicates.
    repeats_are_samples: bool = False
    test_copies: int = 0  # Number of test samples that duplicate a training or validation sample.
    notes: list[str] = field(default_factory=list)  # Assumptions made while loading the data.
    caveats: list[str] = field(default_factory=list)  # Reasons why the scores may not generalize to new data.
    # `columns` through `delimiter` are the schema of a table.
    columns: list[Column] = field(default_factory=list)
    number_inputs: tuple[int, ...] | None = None  # Indices of the inputs that come from numeric columns.
    encoding: str | None = None
    delimiter: str | None = None
    # Shape that gives the column order, if the columns are the pixels of an image.
    pixel_shape: list[int] = field(default_factory=list)
    white: int | None = None  # Pixel value that maps to white in 16-bit image files.
    # Original class labels of an array dataset, if they are not strings.
    class_values: list[bool | int | float] = field(default_factory=list)
    # Input values of an array dataset that map to black and white, if the pixels are not uint8.
    value_range: tuple[float, float] | None = None

    @property
    def metric(self) -> Metric:
        metric = self.task.get_metric(self.chosen_metric, self.log_target)
        if len(self.classes) != 2:
            return metric
        positive = 1 if self.rarest is None else self.rarest
        return metric.select_positive_class(positive, self.classes[positive])

    @property
    def primary_metric(self) -> Metric:
        """The primary metric of a report. On imbalanced classes, unweighted accuracy rewards ignoring rare classes."""
        return BALANCED_ACCURACY if self.imbalanced and not self.chosen_metric else self.metric

    @property
    def test_split_key(self) -> tuple[object, ...]:
        """A key that identifies the test split and the metric. Scores can be paired only if their keys are equal."""
        return self.fingerprint, self.folds, self.counts.get("test"), self.test_copies, self.metric.name
