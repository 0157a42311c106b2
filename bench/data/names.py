"""Heuristics that classify column, file and directory names, and discovery of the table files in a directory."""

import re
import unicodedata
from pathlib import Path

from bench.data.splits import Split
from bench.errors import BadInputError, format_truncated_list

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ROW_ID_PATTERN = re.compile(r"(?i:(.*[ _.-])?(id|index|key|no\.?)|unnamed: \d+|id[ _].*|row.?n.*)|.*[a-z](Id|ID)")
_BIRTH_PATTERN = re.compile(
    r"birth|\bborn\b|\bdob\b|\bd o b\b|\bbday\b|geburt|geboren|naissance|nacimiento|nasc|出生|生年|рожд"
)

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".pq")


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID_WORDS = _make_word_set("id uuid guid pid uid sid")
_IDENTIFIER_WORDS = _ID_WORDS | _make_word_set("no nr num nbr number code key name")
_SUBJECT_WORDS = _make_word_set(
    "patient subject subj participant person individual respondent volunteer user customer client member account "
    "speaker writer student employee player athlete driver donor animal mouse rat cow household family "
    "paciente paziente proband sujet kunde cliente usuario"
)
_GROUP_WORDS = _make_word_set(
    "session group batch lot site hospital clinic school store shop firm company device sensor machine engine unit "
    "trial recording video well"
)
_POSTAL_CODE_WORDS = _make_word_set("zip zipcode postcode postal postleitzahl plz cep pincode")
_LOCATION_WORDS = _POSTAL_CODE_WORDS | _make_word_set(
    "city town state county country region province district borough neighborhood neighbourhood suburb "
    "lat latitude lon lng long longitude"
)
_CATEGORY_WORDS = _make_word_set(
    "category type class label status brand currency gender sex year month week weekday day season"
)
_DATE_WORDS = _make_word_set("date datetime timestamp datum fecha дата 日期 日付")
_TIME_WORDS = _DATE_WORDS | _make_word_set("time stamp day week month period when ts ds dt t")
_EVENT_NOUNS = _make_word_set(
    "order sale sales transaction trans invoice purchase payment trade event observation obs measurement reading "
    "record recorded log logged visit pickup created report local utc unix at of and"
)
_EVENT_VERBS = _make_word_set("recorded logged created observed measured sampled collected taken posted published")
_ENTITY_DATE_WORDS = _make_word_set(
    "expiry expiration expires expire due end last first since until signup sign join joined joining hire hired "
    "registration registered enrolment enrollment renewal release founded built death"
)
_LABEL_WORDS = _make_word_set("label labels class classes category digit letter species breed diagnosis")


def normalize_name(name: str) -> str:
    """Normalize the letter case, Unicode character width and whitespace of `name`."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def normalize_column_name(name: str) -> str:
    """Return a lookup key for `name` that is the same for `sale_price`, `Sale Price` and `SalePrice`."""
    return re.sub(r"(?<=[^\W_])[ _-]+(?=[^\W_])", "", normalize_name(name))


def tokenize_name(name: str) -> list[str]:
    """Split `name` into lowercase words. `patientID2`, `patient_id 2` and `Patient-Id` yield the same words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).replace("#", " no ")
    tokens = re.findall(r"[^\W\d_]+", normalize_name(spaced))
    return [part for word in tokens for part in ((word[:-2], "id") if _is_concatenated_id(word) else (word,))]


def _is_concatenated_id(word: str) -> bool:
    return word.endswith("id") and word[:-2] in _SUBJECT_WORDS


def infer_split_name(name: str) -> str | None:
    """Return the split that `name` refers to, as in `seg_train` or `TestSet`, or None unless exactly one matches."""
    splits = {SPLIT_ALIASES[word] for word in tokenize_name(name) if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def is_row_id_name(name: str) -> bool:
    """Return whether `name` suggests a row identifier. Call this only for a column whose values are unique."""
    return bool(_ROW_ID_PATTERN.fullmatch(name)) or is_id_name(name)


def is_id_name(name: str) -> bool:
    return bool(_ID_WORDS & set(tokenize_name(name))) or (is_subject_name(name) and len(tokenize_name(name)) > 1)


def is_subject_name(name: str) -> bool:
    """Return whether `name` identifies a subject, as `patient`, `subject#` and `user_id` do but `user_age` does not."""
    *leading_tokens, last_token = tokenize_name(name) or [""]
    if last_token in _IDENTIFIER_WORDS:
        return bool(leading_tokens) and leading_tokens[-1] in _SUBJECT_WORDS
    return last_token in _SUBJECT_WORDS and set(leading_tokens) <= _ID_WORDS


def is_group_name(name: str) -> bool:
    """Return whether `name` suggests a group of rows, such as a site, that may also occur in new data."""
    tokens = set(tokenize_name(name))
    return is_id_name(name) or (bool(tokens & _GROUP_WORDS) and tokens <= _GROUP_WORDS | _IDENTIFIER_WORDS)


def is_year_name(name: str) -> bool:
    return tokenize_name(name) in (["year"], ["yr"])


def is_postal_code_name(name: str) -> bool:
    tokens = set(tokenize_name(name))
    return bool(tokens & _POSTAL_CODE_WORDS) and tokens <= _LOCATION_WORDS | _IDENTIFIER_WORDS | _SUBJECT_WORDS | {
        "codigo",
        "código",
        "home",
    }


def is_location_name(name: str) -> bool:
    return bool(_LOCATION_WORDS & set(tokenize_name(name))) or tokenize_name(name) == ["post", "code"]


def is_category_name(name: str) -> bool:
    """Return whether `name` suggests a categorical attribute whose values will also occur in new data."""
    return bool(_CATEGORY_WORDS & set(tokenize_name(name)))


def is_birth_date_name(name: str) -> bool:
    return bool(_BIRTH_PATTERN.search(" ".join(tokenize_name(name))))


def is_date_name(name: str) -> bool:
    return bool(_DATE_WORDS & set(tokenize_name(name)))


def is_row_timestamp_name(name: str) -> bool:
    """Return whether `name` suggests the row's creation time: `timestamp` or `order_date`, but not `cooking_time`."""
    tokens = set(tokenize_name(name))
    return bool(tokens & _TIME_WORDS or "at" in tokens) and tokens <= _TIME_WORDS | _EVENT_NOUNS


def is_event_date_name(name: str) -> bool:
    """Return whether `name` suggests the time of an event. Call this only for a column that contains dates."""
    return bool(set(tokenize_name(name)) & (_TIME_WORDS | _EVENT_VERBS | {"at"}))


def is_entity_date_name(name: str) -> bool:
    """Return whether `name` suggests a date attribute of the row's entity, such as `expiry_date` or `last_login`."""
    return bool(_ENTITY_DATE_WORDS & set(tokenize_name(name)))


def is_label_name(name: str) -> bool:
    tokens = set(tokenize_name(name))
    return bool(tokens & _LABEL_WORDS) and tokens <= _LABEL_WORDS | _IDENTIFIER_WORDS


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES and not path.name.startswith((".", "~$")) and path.is_file()


def list_table_files(directory: Path) -> list[Path]:
    """Return the table files in `directory`, except sample submissions, whose labels are placeholders."""
    return sorted(
        path for path in directory.iterdir() if is_table_file(path) and "submission" not in tokenize_name(path.stem)
    )


def assign_files_to_splits(directory: Path, paths: list[Path]) -> dict[str, Path]:
    """Return the path of each split, with the training split first.

    If no path names the training split, a path that names no split is assigned to it.
    """
    split_by_path = {
        path: infer_split_name(path.stem) or (infer_split_name(path.parent.name) if path.parent != directory else None)
        for path in paths
    }
    if "train" not in split_by_path.values():
        split_by_path = {path: split or "train" for path, split in split_by_path.items()}
    path_by_split = {}
    for split in Split._fields:
        split_paths = [path for path in paths if split_by_path[path] == split]
        if len(split_paths) > 1:
            raise BadInputError(
                f"{directory} has several tables that match the {split} split: "
                f"{format_truncated_list([path.name for path in split_paths], 10)}; expected 1, got "
                f"{len(split_paths):,}. Pass one file, or move the others out of the directory."
            )
        if split_paths:
            path_by_split[split] = split_paths[0]
    return path_by_split
