"""The keyword arguments of the Python API, as `help()` and type checkers see them."""

import inspect
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import bench
from bench.config.options import get_keyword_options
from bench.config.recipe import RECIPE_FIELDS

ROOT = Path(__file__).parents[1]
COMMAND_BY_FUNCTION = {name: name for name in ("run", "study", "check", "history", "predict")} | {"dry_run": "run"}

# Only the modules that define the signatures are analyzed, so that mypy takes seconds.
MYPY_CONFIG = """\
[mypy]
follow_imports = skip
follow_imports_for_stubs = True
ignore_missing_imports = True
no_site_packages = True

[mypy-bench,bench.api,bench.config.*,pathlib.*,collections.*,typing]
follow_imports = silent
"""
VALID_CALLS = [
    'bench.run("mlp,cnn", dataset="digits", measure="size,accuracy", seeds=[0, 1], set={"lr": [1e-3, 3e-3]})',
    'bench.run(["mlp", Net], dataset=Frame(), target="price", column={"zip": "category"}, ignore=["id"])',
    "bench.run(Net, dataset=(Frame(), Frame()), test=Path('test.csv'), out=Path('run'), data_dir='data', epochs=None)",
    "bench.run(seeds=0, batch_sizes='1,128', input_shape=(3, 32, 32), time_budget=1, mean=0.5, std=(0.2, 0.2, 0.2))",
    "bench.run(weights=Path('net.pt'), pretrained=True, set=['lr=0.1', 'flip=true'], config='sweep.toml')",
    "bench.dry_run('mlp', seeds=range(3), set='lr=0.1,0.2', weights=['mlp=a.pt', Path('b.pt')])",
    "bench.study('matched', epochs=1, seeds='0,1', out='study', quiet=True)",
    "bench.check('net.py:build', base='main', modes='fp32', example_inputs={'x': Frame()})",
    "bench.history('v1..main', 'net.py:build', phases=['train'], out=Path('history'))",
    "bench.predict('run', Frame(), 'mlp', encoding='cp1252', decimal=None)",
]
ERROR_CODE_BY_INVALID_CALL = {
    "bench.run(epoch=3)": "call-arg",
    "bench.run(epochs='three')": "arg-type",
    "bench.run(seeds=[0.5])": "list-item",
    "bench.run(out=3)": "arg-type",
    "bench.dry_run(pretrained='yes')": "arg-type",
    "bench.study('matched', tune=3)": "call-arg",
    "bench.check(base='main', ray='auto')": "call-arg",
    "bench.history('v1..main', seeds=0)": "call-arg",
    "bench.predict('run', 'new.csv', date_ordre='day-first')": "call-arg",
}


def normalize_whitespace(text):
    return " ".join(text.split())


@pytest.mark.parametrize("function_name,command", COMMAND_BY_FUNCTION.items())
def test_annotation_lists_command_options(function_name, command):
    (keywords_type,) = typing.get_args(getattr(bench, function_name).__annotations__["options"])
    assert keywords_type.__optional_keys__ == set(get_keyword_options(command))


@pytest.mark.parametrize("function_name,command", COMMAND_BY_FUNCTION.items())
def test_docstring_describes_each_keyword(function_name, command):
    section = inspect.getdoc(getattr(bench, function_name)).partition("\nKeyword Args:\n")[2]
    options = get_keyword_options(command)
    assert re.findall(r"^ {4}(\w+): ", section, re.MULTILINE) == list(options)
    for name, option in options.items():
        assert f"{name}: {option.help}" in normalize_whitespace(section)


def test_docstring_shows_command_specific_default():
    assert "Default: 4.0." in normalize_whitespace(bench.run.__doc__)
    assert "Default: 20.0." in normalize_whitespace(bench.check.__doc__)


def test_recipe_docstring_describes_each_field():
    for name, field in RECIPE_FIELDS.items():
        assert f"{name}: {field.help}" in normalize_whitespace(bench.Recipe.__doc__)


@pytest.mark.integration
def test_api_imports_without_docstrings():
    script = "import bench; print(bench.run.__doc__, bench.Recipe().epochs)"
    command = [sys.executable, "-OO", "-B", "-c", script]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout == "None 10\n"


@pytest.mark.integration
def test_mypy_rejects_only_invalid_keywords(tmp_path):
    pytest.importorskip("mypy")
    lines = ["from pathlib import Path", "import bench", "class Net: ...", "class Frame: ..."]
    lines += [*VALID_CALLS, *ERROR_CODE_BY_INVALID_CALL]
    (tmp_path / "calls.py").write_text("\n".join(lines))
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "calls.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    errors = re.findall(r"^calls\.py:(\d+): error: .*\[([\w-]+)\]$", process.stdout, re.MULTILINE)
    error_code_by_line = {lines[int(line_number) - 1]: code for line_number, code in errors}
    assert error_code_by_line == ERROR_CODE_BY_INVALID_CALL, process.stdout + process.stderr
