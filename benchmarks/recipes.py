"""Evaluate the default recipes and --tune on models that declare no recipe, on the first ten classes of CIFAR-100.

python benchmarks/recipes.py recipes DATA OUT
python benchmarks/recipes.py tuning DATA OUT

The recipes were chosen on the training images of the next ten classes. Repeating a command resumes it.
"""

import argparse
from pathlib import Path
from typing import Any

from PIL import Image

import bench
from bench.config.options import Options
from bench.data.loading import load_dataset

CLASS_COUNT = 10
SEEDS = (0, 1, 2)
EXAMPLE_MODELS_PATH = Path(__file__).parents[1] / "tests" / "example_models.py"
MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "SmallResNet": (f"{EXAMPLE_MODELS_PATH}:SmallResNet", {}),
    "TwoLayers": (f"{EXAMPLE_MODELS_PATH}:TwoLayers", {}),
    "regnet": ("timm:regnetx_002", {}),
    "squeezenet": ("torchvision:squeezenet1_1", {}),
    "mobilenet": ("torchvision:mobilenet_v3_small", {}),
    "convnext": ("timm:test_convnext", {}),
    "vit": ("timm:test_vit", {"depth": 3}),
    "mixer": ("mixer", {"width": 64, "depth": 3}),
}
TUNING_MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "SmallResNet": MODELS["SmallResNet"],
    "squeezenet": MODELS["squeezenet"],
    "bad": (f"{EXAMPLE_MODELS_PATH}:BAD_RECIPE", {"width": 8}),
}


def export_ten_classes(data_directory: Path, output_directory: Path) -> Path:
    """Write the first ten classes to `output_directory`, one directory per class, keeping the official test split."""
    if output_directory.exists():
        return output_directory
    dataset = load_dataset(Options(data_dir=data_directory), print)
    test_rows = set(dataset.get_split().test)
    for row in (dataset.targets < CLASS_COUNT).nonzero()[0]:
        split = "test" if row in test_rows else "train"
        path = output_directory / split / dataset.info.classes[dataset.targets[row]] / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(dataset.inputs[row]).save(path)
    return output_directory


def compare_recipes(name: str, recipes: list[str], output_directory: Path, run_options: dict[str, Any]) -> None:
    model, arguments = MODELS[name]
    for recipe in recipes:
        summary = bench.run(
            model, recipe=recipe, set=arguments, out=output_directory / f"{name}-{recipe}", **run_options
        ).summary
        scores = f"test {summary.test_score.mean():.1%}, validation {summary.val_score.mean():.1%}"
        print(f"{name}, {recipe}: {scores}, {summary.train_seconds.mean():.0f} s", flush=True)


def measure_tuning(name: str, output_directory: Path, run_options: dict[str, Any]) -> None:
    """Print the scores and cost of --tune for model `name`. The search uses a seed that is not in `SEEDS`."""
    model, arguments = TUNING_MODELS[name]
    run = bench.run(model, tune=20, set=arguments, out=output_directory / f"{name}-search", **run_options)
    groups = run.summary.groupby(run.summary.arm.fillna("default"))
    means = groups[["val_score", "test_score", "train_seconds", "selected"]].mean()
    relative_cost = (run.tuning.train_seconds.sum() + means.train_seconds.sum()) / means.train_seconds["default"]
    print(f"{name}: with one seed it costs {relative_cost:.1f} times the default\n{means}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["recipes", "tuning"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", help="evaluate only these models")
    parser.add_argument("--recipes", nargs="+", default=["tuned", "plain", "general", "cnn"])
    args = parser.parse_args()
    dataset = export_ten_classes(args.data, args.out / "cifar100-ten")
    run_options = {"dataset": dataset, "measure": "accuracy", "seeds": SEEDS, "threads": 1, "quiet": True}
    if args.command == "recipes":
        for name in args.only or MODELS:
            compare_recipes(name, args.recipes, args.out, run_options)
    else:
        for name in args.only or TUNING_MODELS:
            measure_tuning(name, args.out, run_options)


if __name__ == "__main__":
    main()
