"""The options of a run. The command line, the Python API and the TOML format are generated from these fields."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.config.declaration import FieldSpec, declare_field, get_field_specs
from bench.config.modes import MODES
from bench.config.specs import DEFAULT_TIMING_BATCH_SIZE, OverrideValue, Phase
from bench.tasks import METRICS, TASKS

ModelReference = str | Callable[..., Any]  # A model name, a builder function or class, or a model instance.
MEASURES = ("size", "speed", "accuracy", "robustness", "layers")
PHASES = tuple(map(str, Phase))
RECIPES = ("tuned", "plain", "long", "general", "low-rank")
COLUMN_TYPES = ("number", "category", "date")
DEFAULT_IMAGE_MODELS = ("mlp", "cnn")
DEFAULT_TABLE_MODELS = ("mlp", "mlp-table", "gradient-boosting")
_DEFAULT_DATASET = "cifar100"
_SECONDS_PER_DAY = 86_400

_model_option = partial(declare_field, group="Models")
_data_option = partial(declare_field, group="Data")
_table_option = partial(declare_field, group="Tables", for_tables=True)
_training_option = partial(declare_field, group="Training")
_measurement_option = partial(declare_field, group="Measuring")
_hardware_option = partial(declare_field, group="Hardware", for_studies=True)
_output_option = partial(declare_field, group="Output", for_studies=True)


class PythonObject(str):
    """An option value passed as a Python object.

    Its string value is derived from the object's type name. Pickling keeps only that string, so the object is never
    sent to another process.
    """

    value: Any

    def __new__(cls, value: object) -> "PythonObject":
        instance = super().__new__(cls, f"python:{type(value).__name__}")
        instance.value = value
        return instance

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


@dataclass(frozen=True)
class Options:
    models: tuple[ModelReference, ...] | None = _model_option(
        None,
        "The models to benchmark. Each is a name shown by the `list` command, timm:NAME, torchvision:NAME, "
        f"FILE.py:NAME or MODULE:NAME. By default {','.join(DEFAULT_IMAGE_MODELS)}; for a table, "
        f"{','.join(DEFAULT_TABLE_MODELS)}.",
        metavar="A,B",
    )
    dataset: str = _data_option(
        _DEFAULT_DATASET,
        "The dataset: a name shown by the `list` command, or the path of your own images or table.",
        metavar="NAME|PATH",
        python_type="object",
        python_help="From Python, also a DataFrame, a pair (inputs, targets) of arrays, or a torch Dataset.",
        for_studies=True,
    )
    test: str | None = _data_option(
        None,
        "The path of a separate test set for your own dataset, in the same format as the dataset.",
        metavar="PATH",
        python_type="object",
        python_help="From Python, also any object that dataset accepts.",
    )
    split: str | None = _data_option(
        None,
        "How to hold out test data: at random, the latest rows by a time column, or whole groups by a group column. "
        "By default it is inferred from the columns.",
        metavar="random|time:COL|group:COL",
    )
    data_dir: Path | None = _data_option(
        None,
        "The directory that contains local copies of the built-in datasets. By default the BENCH_DATA_DIR "
        "environment variable.",
        metavar="DIR",
        local=True,
        for_studies=True,
    )
    image_size: int | None = _data_option(
        None, "Resize all images to a square with this side, in pixels.", limits=(4, 512), metavar="PIXELS"
    )
    input_shape: tuple[int, ...] | None = _data_option(
        None,
        "The shape of one sample, without the batch dimension. Use it to read a table's rows as images, or to "
        "measure size and speed without a dataset.",
        limits=(1, 10**7),
        metavar="3,224,224",
        allow_duplicates=True,
    )
    example_inputs: str | None = _data_option(
        None,
        "An example batch (a tensor, a tuple or a dict) on which to measure size and speed without a dataset.",
        metavar="FILE.py:NAME",
        python_type="object",
        python_help="From Python, also the batch itself, or a function that returns it.",
    )
    outputs: int | None = _data_option(
        None,
        "The number of model outputs when there is no dataset. By default the constructor's default, or 100 if it "
        "has none.",
        limits=(1, 10**7),
        metavar="N",
    )
    target: str | None = _table_option(None, "The name of the column to predict.", metavar="COLUMN")
    task: str | None = _table_option(
        None,
        "Whether to predict a class or a number. By default it is inferred from the target's values.",
        choices=TASKS,
    )
    log_target: bool = _table_option(
        False, "Train on the logarithm of the target, and compute the score on that scale."
    )
    folds: int | None = _data_option(
        None, "Cross-validate with this many folds instead of using a single test split.", limits=(2, 100), metavar="K"
    )
    ignore: tuple[str, ...] = _table_option(
        (), "The columns to exclude from the input features.", metavar="A,B", repeatable=True
    )
    column: tuple[str, ...] = _table_option(
        (),
        f"Override the inferred type of a column with one of: {', '.join(COLUMN_TYPES)}. Repeatable.",
        metavar="NAME=KIND",
        python_help="From Python, also a mapping from column name to type.",
        repeatable=True,
    )
    encoding: str | None = _table_option(
        None, "The text encoding of a table file that is not Unicode, such as cp1252.", metavar="NAME"
    )
    decimal: str | None = _table_option(
        None, "The decimal separator of a table file, if it cannot be inferred.", choices=("point", "comma")
    )
    date_order: str | None = _table_option(
        None,
        "Whether the day or the month comes first in a table's dates, if it cannot be inferred.",
        choices=("day-first", "month-first"),
    )
    recipe: str = _training_option(
        "tuned",
        f"The training recipe (a set of hyperparameters): {', '.join(RECIPES)}, or the name of a model whose "
        "recipe is then used for all models.",
        metavar="NAME",
    )
    metric: str | None = _training_option(
        None,
        "The evaluation metric, which also selects the best epoch and hyperparameters. By default accuracy for "
        "classification and rmse for regression.",
        choices=METRICS,
        metavar="NAME",
    )
    epochs: int | None = _training_option(
        None,
        "The number of training epochs. 0 evaluates pretrained weights without training. By default the recipe "
        "determines it.",
        limits=(0, 100_000),
        metavar="N",
        for_studies=True,
    )
    tune: int | None = _training_option(
        None,
        "Tune each model by evaluating this many hyperparameter configurations on the validation split.",
        limits=(2, 1000),
        metavar="TRIALS",
    )
    seeds: tuple[int, ...] = _training_option(
        (0,),
        "The random seeds. Each model is trained once per seed.",
        limits=(0, 2**32 - 1),
        metavar="0,1,2",
        for_studies=True,
    )
    set: dict[str, tuple[OverrideValue, ...]] = _training_option(
        {},
        "Override a recipe field or a model argument, such as lr=0.1, widths=[64,32] or config.depth=4. Several "
        "comma-separated values run a sweep over them. Repeatable.",
        metavar="lr=0.1,0.2",
        python_help="From Python, also a mapping from name to a value or a list of values to sweep. A value that is "
        "itself a list must be nested, as in {'widths': [[64, 32]]}.",
    )
    no_boosting: bool = _model_option(
        False, "Do not add the gradient-boosting model, which is otherwise included in every run on a table."
    )
    pretrained: bool = _model_option(False, "Load the pretrained weights of timm models, and fine-tune them.")
    weights: tuple[str, ...] = _model_option(
        (),
        "Initialize a model from a state dict or a safetensors file. Add the prefix MODEL= if the file could apply "
        "to several models.",
        metavar="[MODEL=]FILE",
        python_type="Path",
    )
    mean: tuple[float, ...] | None = _model_option(
        None,
        "The per-channel mean with which pretrained weights expect pixels in the range 0 to 1 to be normalized. "
        "Requires --std.",
        metavar="R,G,B",
        allow_duplicates=True,
    )
    std: tuple[float, ...] | None = _model_option(
        None,
        "The per-channel standard deviation for the same normalization as --mean.",
        limits=(1e-6, 1e6),
        metavar="R,G,B",
        allow_duplicates=True,
    )
    measure: tuple[str, ...] = _measurement_option(
        ("size", "speed", "accuracy"),
        "The measurements to take. By default robustness is also measured for each trial where it adds under 3% to "
        "the trial's duration.",
        choices=MEASURES,
        metavar="A,B",
    )
    phases: tuple[str, ...] = _measurement_option(
        PHASES, "The phases to time: the training step, inference, or both.", choices=PHASES, metavar="A,B"
    )
    modes: tuple[str, ...] | None = _measurement_option(
        None,
        "The execution modes (precision and compiler) to time. By default the modes that suit the device.",
        choices=MODES,
        metavar="A,B",
    )
    batch_sizes: tuple[int, ...] | None = _measurement_option(
        None,
        f"The batch sizes to time. By default {DEFAULT_TIMING_BATCH_SIZE}, and on a GPU also a batch size that "
        "saturates the device.",
        limits=(1, 1_000_000),
        metavar="1,128,512",
    )
    time_budget: float = _measurement_option(
        4.0,
        "The time budget, in seconds, for timing each combination of model, mode and batch size. Compilation time is "
        "not counted.",
        limits=(0.01, _SECONDS_PER_DAY),
        metavar="SECONDS",
    )
    timeout: float = _measurement_option(
        120.0,
        "Abort a model that makes no progress for this many seconds.",
        limits=(0.1, _SECONDS_PER_DAY),
        metavar="SECONDS",
    )
    device: str = _hardware_option(
        "auto",
        "The device on which to train and time the models. auto selects a GPU if one is available.",
        metavar="auto|cpu|cuda[:N]|mps",
    )
    threads: int | None = _hardware_option(
        None,
        "The number of CPU threads per job. By default the cores are divided among the jobs.",
        limits=(1, 1024),
        metavar="N",
    )
    jobs: int = _hardware_option(
        1,
        "The number of trials to train in parallel, distributed across the GPUs or CPU cores.",
        limits=(1, 1024),
        metavar="N",
    )
    ray: str | None = _hardware_option(
        None, "The address of a Ray cluster on which to run the training trials.", metavar="ADDRESS", local=True
    )
    out: Path | None = _output_option(
        None,
        "The output directory of the run. If it already contains a run, that run is resumed. By default a new "
        "directory in reports/.",
        metavar="DIR",
        local=True,
    )

    @property
    def resolved_data_dir(self) -> Path | None:
        if self.data_dir:
            return self.data_dir
        from_environment = os.environ.get("BENCH_DATA_DIR")
        return Path(from_environment).expanduser() if from_environment else None

    @property
    def has_dataset(self) -> bool:
        return self.dataset != _DEFAULT_DATASET or not (self.input_shape or self.example_inputs)

    def format_command(self, *subcommand: str) -> str:
        """Return the shell command that reproduces the run on any machine. `subcommand` precedes the options."""
        arguments = ["python", "-m", "bench", *subcommand]
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            default = COMMIT_DEFAULTS.get(subcommand[0], {}).get(name, option.default)
            always_shown = name == "models" and value and subcommand[0] != "study"
            if option.local or (value == default and not always_shown):
                continue
            if option.value_type is dict:
                for key, values in value.items():
                    arguments += [option.flag, f"{key}={format_cli_value(values)}"]
            elif option.repeatable:
                arguments += [argument for item in value for argument in (option.flag, item)]
            elif option.value_type is bool:
                arguments.append(option.flag)
            else:
                arguments += [option.flag, format_cli_value(value)]
        return shlex.join(arguments)


OPTIONS = get_field_specs(Options)
PREDICT_OPTION_NAMES = ("encoding", "decimal", "date_order")

# The defaults of `check` and `history` that differ from those of `run`.
COMMIT_DEFAULTS: dict[str, dict[str, object]] = {
    "check": {"measure": ("size", "speed"), "modes": ("fp32",), "time_budget": 20.0},
    "history": {"measure": ("size", "speed"), "modes": ("fp32",), "time_budget": 10.0},
}
_RUN_ONLY_OPTIONS = ("ray", "out", "tune", "weights", "mean", "std", "no_boosting")
_EXCLUDED_OPTIONS_BY_COMMAND = {
    "check": _RUN_ONLY_OPTIONS,
    "history": (*_RUN_ONLY_OPTIONS, "jobs", "seeds", "epochs", "folds", "measure"),
}


def get_commit_options(command: str) -> dict[str, FieldSpec]:
    """Return the option specs of `command`, which is `check` or `history`."""
    options = {name: option for name, option in OPTIONS.items() if name not in _EXCLUDED_OPTIONS_BY_COMMAND[command]}
    changes: dict[str, dict[str, Any]] = {name: {"default": value} for name, value in COMMIT_DEFAULTS[command].items()}
    changes["models"] = {
        "default": None,
        "help": "The models of this repository to compare across commits, such as FILE.py:build.",
    }
    changes["modes"]["help"] = "The execution modes (precision and compiler) to time."
    changes["batch_sizes"] = {"help": f"The batch sizes to time. By default {DEFAULT_TIMING_BATCH_SIZE}."}
    changes["measure"] |= {"help": "The measurements to compare.", "choices": ("size", "speed", "accuracy")}
    return {name: replace(option, **changes.get(name, {})) for name, option in options.items()}


# The options that each command accepts.
COMMAND_OPTIONS = {
    "run": OPTIONS,
    "study": {name: option for name, option in OPTIONS.items() if option.for_studies},
    "check": get_commit_options("check"),
    "history": get_commit_options("history"),
    "predict": {name: OPTIONS[name] for name in PREDICT_OPTION_NAMES},
}


def get_keyword_options(command: str) -> dict[str, FieldSpec]:
    """Return the options that the API function `command` takes as `**options`. `models` is a named parameter."""
    return {name: option for name, option in COMMAND_OPTIONS[command].items() if name != "models"}


def format_cli_value(value: object) -> str:
    """Format `value` in command-line syntax."""
    if isinstance(value, tuple):
        return ",".join(
            f"[{format_cli_value(item)}]" if isinstance(item, tuple) else format_cli_value(item) for item in value
        )
    if callable(value):
        return f"python:{getattr(value, '__name__', type(value).__name__)}"
    return str(value)
