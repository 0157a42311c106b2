"""The generated reference pages and keyword types match the declarations in the source."""

import ast
import importlib.util
import inspect
import re
from functools import cached_property
from pathlib import Path

import pytest

import bench
from bench.analysis.columns import TABLE_SCHEMAS
from bench.analysis.frames import Run
from bench.config.options import OPTIONS

ROOT = Path(__file__).parents[1]
_spec = importlib.util.spec_from_file_location("generate_reference", ROOT / "scripts" / "generate_reference.py")
generator = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(generator)

GENERATED_PATHS = [
    "bench/config/keywords.py",
    *(f"docs/reference/{name}.md" for name in ("options", "recipe-fields", "csv-columns", "python-api")),
]
PUBLIC_OBJECTS = [
    *generator.list_exports(),
    *((module, name) for module, names in generator.RETURNED_CLASSES.items() for name in names),
]
# Users' scripts depend on these names and their order, so add a new column at the end.
RELEASED_COLUMNS = {
    "summary.csv": "model dataset seed fold status params epochs best_epoch metric val_score test_score train_seconds "
    "top5 balanced_accuracy train_score setting selected mode dtype hardware fallback "
    "trained_params pretrained altered recipe temperature calibration_error accuracy trivial_score",
    "throughput.csv": "model phase mode batch_size status samples_per_s ci_low ci_high compile_seconds compile_cache "
    "graph_breaks break_even_steps latency_p50_ms latency_p95_ms latency_p99_ms latency_samples peak_memory_bytes "
    "flops_per_s share_of_peak output_error dtype rounds noisy setting hardware batch_limit "
    "speedup speedup_low speedup_high memory_format threads allocator optimizer altered",
    "sizes.csv": "model status params flops train_flops setting trained_params uncounted pretrained altered",
    "tuning.csv": "model fold candidate base epochs status val_score val_loss train_seconds "
    "optimizer lr muon_lr weight_decay label_smoothing warmup",
    "layers.csv": "model phase mode batch_size setting name type output_shape params flops weight_bytes "
    "activation_bytes forward_ms backward_ms share",
    "stages.csv": "model phase mode batch_size setting stage ms share",
    "history.csv": "commit subject model setting phase mode batch_size status samples_per_s speedup speedup_low "
    "speedup_high step step_low step_high peak_memory_bytes params flops",
    "layers": "model name type params",
    "curves": "trial model seed fold epoch train_loss val_loss val_score seconds",
}


@pytest.fixture(scope="module")
def generated_files():
    return dict(generator.generate_files())


def test_generator_outputs_expected_paths(generated_files):
    assert list(generated_files) == GENERATED_PATHS


@pytest.mark.parametrize("path", GENERATED_PATHS)
def test_generated_file_is_up_to_date(generated_files, path):
    stored_text = (ROOT / path).read_text(encoding="utf-8")
    assert stored_text == generated_files[path], "Run `python scripts/generate_reference.py`."


def test_output_ignores_terminal_settings(generated_files, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert dict(generator.generate_files()) == generated_files


def test_options_page_describes_every_option(generated_files):
    page = generated_files["docs/reference/options.md"]
    assert [name for name, option in OPTIONS.items() if not re.search(rf"\| `{option.flag}[ `]", page)] == []


def test_api_page_covers_every_export(generated_files):
    documented_names = re.findall(r"^### `bench\.(\w+)`", generated_files["docs/reference/python-api.md"], re.MULTILINE)
    assert sorted(documented_names) == sorted(bench.__all__)


def list_documented_names(docstring, section):
    body = docstring.partition(f"\n{section}:\n")[2].partition("\n\n")[0]
    return re.findall(r"^ {4}\**(\w+): ", body, re.MULTILINE)


def assert_complete_docstring(function):
    docstring = ast.get_docstring(function)
    assert docstring, function.name
    if generator.is_property(function):
        return
    arguments = function.args
    parameters = filter(None, [*arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg])
    parameter_names = [parameter.arg for parameter in parameters if parameter.arg != "self"]
    assert list_documented_names(docstring, "Args") == parameter_names, function.name
    assert ("\nReturns:\n" in docstring) == (ast.unparse(function.returns) != "None"), function.name


@pytest.mark.parametrize("module,name", PUBLIC_OBJECTS)
def test_public_docstring_matches_definition(module, name):
    definition = generator.find_definition(module, name)
    if isinstance(definition, ast.FunctionDef):
        assert_complete_docstring(definition)
        return
    assert ast.get_docstring(definition)
    # The docstring of `Recipe` gets its attributes at import time.
    docstring = inspect.getdoc(bench.Recipe) if name == "Recipe" else ast.get_docstring(definition)
    field_names = {node.target.id for node in definition.body if isinstance(node, ast.AnnAssign)}
    assert field_names <= set(list_documented_names(docstring, "Attributes"))
    for method in generator.list_public_methods(definition):
        assert_complete_docstring(method)


@pytest.mark.parametrize("table_name", RELEASED_COLUMNS)
def test_released_columns_keep_names_and_order(table_name):
    (schema,) = (schema for schema in TABLE_SCHEMAS if (schema.file_name or schema.attribute) == table_name)
    expected_columns = RELEASED_COLUMNS[table_name].split()
    assert list(schema.columns)[: len(expected_columns)] == expected_columns


def test_every_dataframe_matches_its_schema():
    loaded_run = bench.load(ROOT / "tests" / "fixtures" / "format-2")
    frame_names = [name for name, member in vars(Run).items() if isinstance(member, cached_property)]
    actual_columns = {name: list(getattr(loaded_run, name).columns) for name in frame_names}
    assert actual_columns == {schema.attribute: list(schema.columns) for schema in TABLE_SCHEMAS if schema.attribute}
