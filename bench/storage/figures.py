"""Charts and tables as serializable data. Reports are rendered from them, and studies store them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Estimate = tuple[float, float, float]  # The value, and the lower and upper bounds of its interval.
Axes = Literal["", "x", "y", "xy"]
_MAX_NARROW_TABLE_COLUMNS = 4


@dataclass(frozen=True)
class Point:
    series: str
    colour: str  # Name of the model whose color the point uses.
    x: float
    y: float | str
    low: float | None = None
    high: float | None = None
    band: tuple[float, float] | None = None  # Expected range of the value.
    front: bool = False  # Whether the point is on the Pareto front.
    text: str = ""  # Label rendered next to the point.


@dataclass
class Chart:
    title: str
    kind: Literal["bars", "dots", "lines", "scatter"]  # "bars" and "dots" have a categorical y axis.
    x_label: str
    y_label: str = ""
    points: list[Point] = field(default_factory=list)
    log: Axes = ""
    percent: Axes = ""
    diagonal: bool = False
    caption: str = ""
    ticks: list[str] = field(default_factory=list)  # Tick labels. If set, each x is an index into this list.
    y_limits: tuple[float, float] | None = None
    scattered: list[str] = field(default_factory=list)  # Series of a line chart that are drawn as markers only.

    def add_point(
        self,
        series: str,
        x: float | Estimate,
        y: float | str | Estimate,
        color: str = "",
        expected_range: tuple[float, float] | None = None,
        is_on_pareto_front: bool = False,
        text: str = "",
    ) -> None:
        """Append a point to `series`. At most one of `x` and `y` may be an Estimate with an interval."""
        low = high = None
        if isinstance(x, tuple):
            x, low, high = x
        if isinstance(y, tuple):
            y, low, high = y
        self.points.append(Point(series, color or series, x, y, low, high, expected_range, is_on_pareto_front, text))


@dataclass
class Cell:
    text: str
    value: float | None = None  # The number by which the column is sorted; None for a text cell.
    detail: str = ""


Row = dict[str, Cell | str | None]  # Maps column names to cells.


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[Cell]]
    caption: str = ""

    @property
    def fits_beside_charts(self) -> bool:
        return bool(self.title) and len(self.columns) <= _MAX_NARROW_TABLE_COLUMNS

    @cached_property
    def numeric_column_indices(self) -> set[int]:
        return {column for row in self.rows for column, cell in enumerate(row) if cell.value is not None}

    @classmethod
    def from_rows(cls, title: str, rows: Sequence[Mapping[str, Cell | str | None]], caption: str = "") -> "Table":
        """Build a table from `rows`, omitting the columns that are empty in every row."""
        names = dict.fromkeys(name for row in rows for name in row)
        columns = [name for name in names if any(row.get(name) for row in rows)]
        cells = [[_to_cell(row.get(name)) for name in columns] for row in rows]
        return cls(title, columns, cells, caption)


def _to_cell(content: Cell | str | None) -> Cell:
    return content if isinstance(content, Cell) else Cell(content or "")
