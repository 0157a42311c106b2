"""Search spaces and candidate sampling for --tune. Optuna proposes candidates and ranks hyperparameter importance."""

import math
from collections.abc import Mapping
from dataclasses import replace

import optuna

from bench.analysis.labels import BASE_RECIPE_KEY
from bench.config.recipe import Recipe
from bench.config.specs import Overrides, OverrideValue, TrialSpec
from bench.training.trial import NAMED_ESTIMATORS

# The minimum and maximum factors by which a candidate multiplies each field of its base recipe.
_MULTIPLIER_RANGES = {"lr": (0.125, 8.0), "weight_decay": (0.1, 10.0)}
_VALUE_RANGES = {"label_smoothing": (0.0, 0.4), "warmup": (0.0, 0.4)}  # The minimum and maximum of each field.
_RANDOM_STARTUP_FRACTION = 0.4  # Fraction of the candidates sampled at random before TPE uses the losses.


class RecipeSearchSpace:
    """Search space of a neural network, in which each candidate varies one of a few base recipes."""

    def __init__(self, default_trial: TrialSpec, alternative_recipes: Mapping[str, Recipe], has_classes: bool) -> None:
        self.default_trial = default_trial
        self.has_classes = has_classes
        self.base_recipes = {"default": default_trial.recipe}
        for name, recipe in alternative_recipes.items():
            if recipe not in self.base_recipes.values():
                self.base_recipes[name] = recipe
        self.base_names = list(self.base_recipes)

    def get_base_candidate(self, base_name: str) -> tuple[TrialSpec, dict[str, OverrideValue]]:
        """Return the trial of the unmodified base recipe and its parameters in the search space."""
        recipe = self.base_recipes[base_name]
        params = {"lr": 1.0, "weight_decay": 1.0, "label_smoothing": recipe.label_smoothing, "warmup": recipe.warmup}
        return self._build_trial(recipe), {name: _clamp_to_search_range(name, value) for name, value in params.items()}

    def suggest_candidate(self, base_name: str, optuna_trial: optuna.Trial) -> TrialSpec:
        recipe = self.base_recipes[base_name]
        values: dict[str, float] = {}
        for name, (low, high) in _MULTIPLIER_RANGES.items():
            if name not in self.default_trial.user_fields:
                factor = optuna_trial.suggest_float(name, low, high, log=True)
                values[name] = factor * getattr(recipe, name)
                if name == "lr" and "muon_lr" not in self.default_trial.user_fields:
                    values["muon_lr"] = factor * recipe.muon_lr
        for name, (low, high) in _VALUE_RANGES.items():
            if name not in self.default_trial.user_fields and (name != "label_smoothing" or self.has_classes):
                values[name] = optuna_trial.suggest_float(name, low, high)
        return self._build_trial(recipe.apply_overrides(values))

    def shorten_trial(self, trial: TrialSpec, fraction: float) -> TrialSpec:
        epochs = max(round(fraction * trial.recipe.epochs), 1)
        return replace(trial, recipe=replace(trial.recipe, epochs=epochs), setting={"epochs": epochs})

    def _build_trial(self, recipe: Recipe) -> TrialSpec:
        return replace(self.default_trial, recipe=recipe)


class EstimatorSearchSpace:
    """Search space of a named estimator, in which each candidate has different constructor arguments."""

    def __init__(self, default_trial: TrialSpec) -> None:
        self.default_trial = default_trial
        self.estimator = NAMED_ESTIMATORS[default_trial.model.name]
        self.ranges = {
            name: limits
            for name, limits in self.estimator.search_space.items()
            if name not in default_trial.user_fields
        }
        self.base_names = ["default"]

    def get_base_candidate(self, base_name: str) -> tuple[TrialSpec, dict[str, OverrideValue]]:
        return self.default_trial, {name: self.default_trial.model.arguments[name] for name in self.ranges}

    def suggest_candidate(self, base_name: str, optuna_trial: optuna.Trial) -> TrialSpec:
        values: Overrides = {}
        for name, (low, high) in self.ranges.items():
            if self.estimator.hyperparameters[name].value_type is int:
                values[name] = optuna_trial.suggest_int(name, int(low), int(high), log=True)
            else:
                values[name] = optuna_trial.suggest_float(name, low, high, log=True)
        return _replace_model_arguments(self.default_trial, self.default_trial.model.arguments | values)

    def shorten_trial(self, trial: TrialSpec, fraction: float) -> TrialSpec:
        short_trial = _replace_model_arguments(trial, self.estimator.scale_budget(trial.model.arguments, fraction))
        return replace(short_trial, setting={"share": fraction})


def _replace_model_arguments(trial: TrialSpec, arguments: Overrides) -> TrialSpec:
    return replace(trial, model=replace(trial.model, arguments=arguments))


class CandidateSampler:
    """Deterministic sampler: equal losses produce equal candidates, so a search resumes by replaying stored losses."""

    def __init__(self, space: RecipeSearchSpace | EstimatorSearchSpace, candidate_count: int) -> None:
        self.space = space
        self.base_names = space.base_names
        self.optuna_trials: list[optuna.Trial] = []
        self.trials: list[TrialSpec] = []
        sampler = optuna.samplers.TPESampler(
            seed=0, n_startup_trials=math.ceil(_RANDOM_STARTUP_FRACTION * candidate_count)
        )
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(sampler=sampler, direction="minimize")

    def sample_candidate(self) -> int:
        """Sample a candidate and return its index.

        The first candidates are the unmodified base recipes, including the default.
        """
        index = len(self.optuna_trials)
        base_trial = None
        if index < len(self.base_names):
            base_trial, params = self.space.get_base_candidate(self.base_names[index])
            self.study.enqueue_trial({BASE_RECIPE_KEY: self.base_names[index], **params})
        optuna_trial = self.study.ask()
        suggested_trial = self.space.suggest_candidate(
            optuna_trial.suggest_categorical(BASE_RECIPE_KEY, self.base_names), optuna_trial
        )
        self.optuna_trials.append(optuna_trial)
        self.trials.append(replace(base_trial or suggested_trial, recipe_source="tuned by the search"))
        return index

    def get_base_name(self, index: int) -> str:
        return self.optuna_trials[index].params[BASE_RECIPE_KEY]

    def report_loss(self, index: int, loss: float) -> None:
        self.study.tell(self.optuna_trials[index], loss)

    def compute_importances(self) -> dict[str, float]:
        """Return the fANOVA importance of each hyperparameter.

        Optuna's default evaluator only compares the best trials with the rest, so it misses the hyperparameters that
        cause the worst losses.
        """
        losses = {trial.value for trial in self.study.trials if trial.value is not None and math.isfinite(trial.value)}
        if len(losses) <= len(self.base_names) + 1:
            return {}
        importance_by_name = optuna.importance.get_param_importances(
            self.study,
            evaluator=optuna.importance.FanovaImportanceEvaluator(seed=0),
            # A diverged trial gets the highest finite loss.
            target=lambda trial: min(trial.values[0], max(losses)),
        )
        return {
            name: float(importance)
            for name, importance in importance_by_name.items()
            if name != BASE_RECIPE_KEY or len(self.base_names) > 1
        }


def _clamp_to_search_range(name: str, value: float) -> float:
    low, high = (_MULTIPLIER_RANGES | _VALUE_RANGES)[name]
    return min(max(value, low), high)
