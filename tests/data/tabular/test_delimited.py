"""Tests of parsing delimited text: quoting, line numbers, summary rows, headers and encodings."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import BadInputError
from bench.data.tabular.readers import read_raw_table
from tables import format_summary_and_warnings, load_table, make_noise, make_numeric_table, write_table

BASE_TABLE = make_numeric_table(120).assign(y=500 + make_noise(120))
BASE_CSV = BASE_TABLE.assign(note="ok", last="ok").to_csv(index=False)


def replace_text_fields(replacements_by_line, text=BASE_CSV):
    """Return `text` with the fields `ok,ok` replaced on the 1-based lines in `replacements_by_line`."""
    lines = text.splitlines()
    for line_number, replacement in replacements_by_line.items():
        lines[line_number - 1] = lines[line_number - 1].replace("ok,ok", replacement)
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "replacements,line_number",
    [
        ({11: 'ok,"as is'}, 11),
        ({11: '"as is,ok'}, 11),
        ({120: 'ok,"as is'}, 120),
        ({11: 'ok,"as is', 70: 'ok,"as was'}, 11),
        ({11: '"as is,ok', 12: '12",ok'}, 11),
    ],
)
def test_unclosed_quote_is_rejected(tmp_path, replacements, line_number):
    with pytest.raises(BadInputError, match=f"line {line_number}: a quote is not closed"):
        load_table(tmp_path, replace_text_fields(replacements))


@pytest.mark.integration
def test_unclosed_quote_in_large_file_is_rejected(tmp_path):
    text = replace_text_fields({300: 'ok,"as'}, BASE_CSV + BASE_CSV.partition("\n")[2] * 5000)
    with pytest.raises(BadInputError, match="line 300: a quote is not closed"):
        load_table(tmp_path, text)


def test_line_numbers_count_blank_lines_and_quoted_newlines(tmp_path):
    text = replace_text_fields({3: '"two\nlines",ok\n\n  ', 9: "ok"})
    with pytest.raises(BadInputError, match="line 13: 5 fields"):
        load_table(tmp_path, "A title\n" + text)


FIELD_VALUES = st.text(st.sampled_from('ab1 ,;"\né'), max_size=6).map(lambda value: f"x{value}x")


@pytest.mark.integration
@given(st.lists(st.tuples(FIELD_VALUES, FIELD_VALUES), min_size=1, max_size=30), st.sampled_from(["\n", "\r\n"]))
def test_quoted_fields_round_trip(tmp_path_factory, quoted_rows, line_terminator):
    rows = quoted_rows + [("unquoted", "row")] * 150
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator=line_terminator).writerows([("first", "second"), *rows])
    raw_table = read_raw_table(write_table(tmp_path_factory.mktemp("fields"), buffer.getvalue()), ["first"])
    assert list(raw_table.frame.itertuples(index=False, name=None)) == rows


def append_rows(*rows):
    return pd.concat([BASE_TABLE.assign(shop="north"), pd.DataFrame(rows).round(3)])


TOTALS = dict(BASE_TABLE.sum())
MEANS = dict(BASE_TABLE.mean())


@pytest.mark.parametrize(
    "table,message",
    [
        (append_rows(TOTALS), "line 122 contains the totals"),
        (append_rows({"shop": "合計", "y": TOTALS["y"].round()}), "line 122 contains the totals"),
        (append_rows(dict(TOTALS, shop="Summe"), dict(MEANS, shop="Mittel")), "line 122 contains the totals"),
        (
            pd.concat([BASE_TABLE[:50], BASE_TABLE[:50].sum().to_frame().T, BASE_TABLE[50:]]),
            "line 52 contains the totals",
        ),
        (append_rows(TOTALS)[::-1], "line 2 contains the totals"),
        (append_rows(MEANS)[["a", "b", "c", "y"]], "line 122 contains the means"),
    ],
)
def test_summary_row_is_rejected(tmp_path, table, message):
    with pytest.raises(BadInputError, match=message):
        load_table(tmp_path, table)


@pytest.mark.integration
@given(st.integers(0, 10**6), st.integers(12, 60), st.integers(1, 5), st.sampled_from([2, 6, 1000]))
def test_data_row_is_not_detected_as_summary(tmp_path_factory, seed, row_count, column_count, upper_bound):
    values = np.random.default_rng(seed).integers(upper_bound, size=(row_count, column_count))
    table = (
        pd.DataFrame(values).add_prefix("x").assign(z=make_noise(row_count, seed + 1), y=make_noise(row_count, seed))
    )
    assert len(load_table(tmp_path_factory.mktemp("rows"), table).keys) == row_count


FRAUD_TABLE = make_numeric_table(200).assign(fraud=np.where(np.arange(200) % 10 == 3, "fraud", "legit"))
FRAUD_TEXT_TABLE = FRAUD_TABLE.assign(
    a=np.resize(["p", "q", "r", "s"], 200), b=FRAUD_TABLE.b.map("w{}".format), c=FRAUD_TABLE.c.map("w{}".format)
).rename(index="row{}".format)


@pytest.mark.parametrize("table", [FRAUD_TABLE, FRAUD_TEXT_TABLE], ids=["numeric", "text"])
def test_row_containing_target_name_is_not_header(tmp_path, table):
    assert len(load_table(tmp_path, table.to_csv(), "fraud").keys) == 200


@pytest.mark.parametrize(
    "table,target",
    [
        (BASE_TABLE.assign(y=(BASE_TABLE.a > 0).astype(int)), "0"),
        (BASE_TABLE.assign(y=(BASE_TABLE.a > 0).astype(int)), "label"),
        (BASE_TABLE.assign(y=np.where(BASE_TABLE.a > 0, "setosa", "virginica")), "setosa"),
        (BASE_TABLE.gt(0).replace({True: "p", False: "e"}), "p"),
    ],
)
def test_missing_header_is_rejected(tmp_path, table, target):
    with pytest.raises(BadInputError, match="no header"):
        load_table(tmp_path, table.to_csv(index=False, header=False), target)


@pytest.mark.parametrize("column_names", [[0, 1, 2, 3], [2019, 2020, 2021, "y"], [17, 4, 9, "y"]])
def test_numeric_column_names_are_accepted(tmp_path, column_names):
    assert len(load_table(tmp_path, BASE_TABLE.set_axis(column_names, axis=1), str(column_names[-1])).keys) == 120


def test_summary_lists_title_lines(tmp_path):
    dataset = load_table(tmp_path, "Sales\nExported,2024\n" + BASE_CSV)
    assert "read as titles: 1, 2." in format_summary_and_warnings(dataset)


def test_data_row_above_header_is_rejected(tmp_path):
    with pytest.raises(BadInputError, match="line 1 contains data, but the header is on line 2"):
        load_table(tmp_path, BASE_CSV.splitlines()[5] + "\n" + BASE_CSV)


CODE_PAGE_CASES = [
    ("cp1252", ["ação", "não"]),
    ("cp1251", ["да", "нет"]),
    ("cp932", ["いいえ", "はい"]),
    ("cp936", ["否", "是"]),
]
OTHER_ENCODINGS = ["latin-1", "ISO-8859-15", "mac_roman", "cp850", "utf-16-le", "utf-32", "gb18030"]


def encode_csv(classes, encoding):
    return BASE_TABLE.assign(y=classes * 60).to_csv(index=False).encode(encoding)


@pytest.mark.parametrize("encoding,classes", CODE_PAGE_CASES)
def test_code_page_error_suggests_encoding(tmp_path, encoding, classes):
    with pytest.raises(BadInputError, match=f"--encoding.*{encoding}"):
        load_table(tmp_path, encode_csv(classes, encoding))


@pytest.mark.parametrize(
    "encoding,classes", [*CODE_PAGE_CASES, *((encoding, ["café", "thé"]) for encoding in OTHER_ENCODINGS)]
)
def test_encoding_option_decodes_file(tmp_path, encoding, classes):
    assert load_table(tmp_path, encode_csv(classes, encoding), encoding=encoding).info.classes == classes
