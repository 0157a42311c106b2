"""The columns of each CSV file and DataFrame, with the descriptions that generate their reference page."""

from collections.abc import Mapping
from typing import NamedTuple

from bench.config.recipe import RECIPE_FIELDS
from bench.storage.run_directory import (
    BASELINES_FILE,
    HISTORY_CSV_FILE,
    LAYERS_FILE,
    SIZES_FILE,
    STAGES_FILE,
    SUMMARY_FILE,
    THROUGHPUT_FILE,
    TUNING_FILE,
)

# Each dict below maps a column name to its description in docs/reference/csv-columns.md, in the order of the columns.
_SHARED_COLUMNS = {
    "model": "The name of the model.",
    "status": "`ok`, or the [outcome](run-directory.md#statuses) and its reason.",
    "setting": "The overrides that identify the configuration, as `name=value` pairs or a label.",
    "seed": "The random seed.",
    "fold": "The zero-based cross-validation fold, with `--folds`.",
    "phase": "`train` or `inference`.",
    "mode": "The execution mode (precision and compiler).",
    "batch_size": "The number of samples per step.",
    "dtype": "The floating-point type of the computation.",
    "hardware": "The hardware on which the result was measured.",
    "name": "The qualified name of the module.",
    "type": "The class name of the module.",
    "params": "The number of parameters.",
    "trained_params": "The number of parameters that training updates.",
    "flops": "The FLOPs of the forward pass per sample. A multiply-add counts as 2.",
    "pretrained": "Whether the model starts from pretrained weights.",
    "altered": "How the architecture differs from the timm or torchvision model of the same name.",
    "epochs": "The number of training epochs.",
    "val_score": "The metric on the validation split.",
    "val_loss": "The loss on the validation split.",
    "train_seconds": "The [total training time](statistics.md#what-makes-a-result-fair), in seconds.",
    "samples_per_s": "The throughput, in samples per second. A GPU is synchronized only between blocks of steps.",
    "peak_memory_bytes": "The peak size of all tensors in a step: weights, optimizer state, activations and gradients. "
    "Empty on MPS, and for `reduce-overhead` and `max-autotune` on CUDA.",
    "share": "The fraction of the profiled step time.",
}


def _select_shared_columns(*names: str) -> dict[str, str]:
    return {name: _SHARED_COLUMNS[name] for name in names}


def _describe_interval_columns(column: str, prefix: str = "") -> dict[str, str]:
    return {
        f"{prefix or column}_{suffix}": f"The {bound} bound of the 95% confidence interval of `{column}`."
        for suffix, bound in (("low", "lower"), ("high", "upper"))
    }


SUMMARY_COLUMNS = {
    **_select_shared_columns("model"),
    "dataset": "The name of the dataset.",
    **_select_shared_columns("seed", "fold", "status", "params", "epochs"),
    "best_epoch": "The epoch whose weights were kept, counting from 1.",
    "metric": "The [metric](statistics.md#metrics) of the score columns. Accuracy is a fraction.",
    **_select_shared_columns("val_score"),
    "test_score": "The metric on the test split or, with `--folds`, on the held-out fold.",
    **_select_shared_columns("train_seconds"),
    "top5": "The top-5 test accuracy, if there are more than five classes.",
    "balanced_accuracy": "The mean recall over the classes, on the test split.",
    "train_score": "The metric on about 4,000 training samples at most, without augmentation.",
    **_select_shared_columns("setting"),
    "selected": "Whether the trial belongs to the model's best configuration by validation score. Empty in a study.",
    **_select_shared_columns("mode", "dtype", "hardware"),
    "fallback": "Why the optimized mode failed, if the trial was retried with the eager reference implementation.",
    **_select_shared_columns("trained_params", "pretrained", "altered"),
    "recipe": "The origin of the recipe.",
    "temperature": "The [calibration](statistics.md#calibration) temperature that the logits are divided by.",
    "calibration_error": "The expected calibration error on the test split.",
    "accuracy": "The test accuracy, regardless of `metric`.",
    "trivial_score": "The test score of the [dummy baseline](statistics.md#dummy-baseline).",
}
THROUGHPUT_COLUMNS = {
    **_select_shared_columns("model", "phase", "mode", "batch_size", "status", "samples_per_s"),
    **_describe_interval_columns("samples_per_s", prefix="ci"),
    "compile_seconds": "The compilation time in the first replicate, in seconds.",
    "compile_cache": "`warm` if Inductor's cache contained the graph in the first replicate, and otherwise `cold`.",
    "graph_breaks": "The number of graph breaks under `torch.compile`.",
    "break_even_steps": "The number of steps that amortizes compilation, compared with eager execution at the same "
    "precision. `never` unless the speedup is significant.",
    "latency_p50_ms": "The median time of a single synchronized step, in milliseconds.",
    "latency_p95_ms": "The 95th percentile of that time.",
    "latency_p99_ms": "The 99th percentile of that time.",
    "latency_samples": "The number of single steps timed. With few, the upper percentiles are close to the maximum.",
    **_select_shared_columns("peak_memory_bytes"),
    "flops_per_s": "The FLOPs of matrix multiplications and convolutions per second.",
    "share_of_peak": "`flops_per_s` as a fraction of the best rate measured for a large matrix multiplication at "
    "`dtype`. A convolution algorithm that saves arithmetic can exceed 1.",
    "output_error": "For inference, the largest difference from the fp32 outputs, as a fraction of the largest output.",
    **_select_shared_columns("dtype"),
    "rounds": "The number of [replicates](statistics.md#throughput-and-speedup).",
    "noisy": "Whether the confidence interval of the throughput is wider than ±5%.",
    **_select_shared_columns("setting", "hardware"),
    "batch_limit": "What ended the search for a saturating batch size: `throughput`, `memory`, `input size` or "
    "`error`. Empty for other batch sizes.",
    "speedup": "The throughput divided by that of `fp32`, for the same model, phase and batch size.",
    **_describe_interval_columns("speedup"),
    "memory_format": "`channels_last` or `contiguous_format`.",
    "threads": "The number of CPU threads.",
    "allocator": "The malloc settings, on a CPU.",
    "optimizer": "The optimizer of the training step.",
    **_select_shared_columns("altered"),
}
SIZE_COLUMNS = {
    **_select_shared_columns("model", "status", "params", "flops"),
    "train_flops": "The FLOPs of the forward and backward passes per sample.",
    **_select_shared_columns("setting", "trained_params"),
    "uncounted": "The operations that the FLOP counts do not include.",
    **_select_shared_columns("pretrained", "altered"),
}
TUNING_COLUMNS = {
    **_select_shared_columns("model", "fold"),
    "candidate": "The zero-based index of the candidate. A promoted candidate has a second row, with more epochs.",
    "base": "The base recipe that the candidate varies.",
    **_select_shared_columns("epochs", "status", "val_score", "val_loss", "train_seconds"),
    **{
        name: RECIPE_FIELDS[name].help
        for name in ("optimizer", "lr", "muon_lr", "weight_decay", "label_smoothing", "warmup")
    },
}
_PROFILE_COLUMNS = _select_shared_columns("model", "phase", "mode", "batch_size", "setting")
LAYER_COST_COLUMNS = {
    **_PROFILE_COLUMNS,
    **_select_shared_columns("name", "type"),
    "output_shape": "The dimensions of the module's output, joined by `x`.",
    **_select_shared_columns("params", "flops"),
    "weight_bytes": "The size of the parameters and buffers.",
    "activation_bytes": "The total memory that the forward pass allocates.",
    "forward_ms": "The time of the forward pass, in milliseconds.",
    "backward_ms": "The time of the backward pass, in milliseconds.",
    **_select_shared_columns("share"),
}
STAGE_COLUMNS = {
    **_PROFILE_COLUMNS,
    "stage": "`data`, `forward`, `backward` or `optimiser`.",
    "ms": "The time of the stage, in milliseconds.",
    **_select_shared_columns("share"),
}
LAYER_COLUMNS = _select_shared_columns("model", "name", "type", "params")
CURVE_COLUMNS = {
    "trial": "The name of the trial, which is also the name of its checkpoint.",
    **_select_shared_columns("model", "seed", "fold"),
    "epoch": "The epoch, counting from 1.",
    "train_loss": "The mean training loss in the epoch.",
    **_select_shared_columns("val_loss", "val_score"),
    "seconds": "The cumulative training time at the end of the epoch.",
}
HISTORY_COLUMNS = {
    "commit": "The abbreviated hash of the commit.",
    "subject": "The subject line of the commit.",
    **_select_shared_columns("model", "setting", "phase", "mode", "batch_size", "status", "samples_per_s"),
    "speedup": "The throughput divided by that of the first commit.",
    **_describe_interval_columns("speedup"),
    "step": "The throughput divided by that of the previous commit.",
    **_describe_interval_columns("step"),
    **_select_shared_columns("peak_memory_bytes", "params", "flops"),
}


class TableSchema(NamedTuple):
    file_name: str | None  # The name of the CSV file, or None if the table is not written to one.
    attribute: str | None  # The property of `Run` that returns the table, if there is one.
    columns: Mapping[str, str]
    description: str


TABLE_SCHEMAS = (
    TableSchema(
        SUMMARY_FILE,
        "summary",
        SUMMARY_COLUMNS,
        "One row per neural network trial. Each swept name adds a column at the end. A study or `--tune` adds `arm`, "
        "the label of the configuration.",
    ),
    TableSchema(
        BASELINES_FILE, "baselines", SUMMARY_COLUMNS, f"One row per gradient boosting trial, as in `{SUMMARY_FILE}`."
    ),
    TableSchema(THROUGHPUT_FILE, "throughput", THROUGHPUT_COLUMNS, "One row per model, phase, mode and batch size."),
    TableSchema(SIZES_FILE, "sizes", SIZE_COLUMNS, "One row per model instance."),
    TableSchema(
        TUNING_FILE,
        "tuning",
        TUNING_COLUMNS,
        "One row per search trial of `--tune`. Each hyperparameter of gradient boosting adds a column at the end.",
    ),
    TableSchema(
        LAYERS_FILE,
        "layer_costs",
        LAYER_COST_COLUMNS,
        "One row per module that `--measure layers` profiled. A module's costs exclude the modules that it calls.",
    ),
    TableSchema(STAGES_FILE, "stages", STAGE_COLUMNS, "One row per stage of each profiled step."),
    TableSchema(None, "layers", LAYER_COLUMNS, "One row per module that has parameters."),
    TableSchema(None, "curves", CURVE_COLUMNS, "One row per epoch of each trial."),
    TableSchema(HISTORY_CSV_FILE, None, HISTORY_COLUMNS, "The output of `history`: one row per commit and benchmark."),
)
