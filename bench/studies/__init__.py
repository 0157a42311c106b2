"""The built-in studies. Each defines trials and charts, and uses the same training loop and report as a run."""

from bench.errors import make_unknown_name_error
from bench.studies import claims, textbook
from bench.studies.ablations import PRECISION_STUDY, RECIPE_STUDY
from bench.studies.mlp_vs_cnn import MATCHED_STUDY, PERMUTED_PIXELS_STUDY, SHIFT_STUDY
from bench.studies.regression import POLYNOMIAL_STUDY, WEIGHT_DECAY_STUDY
from bench.studies.study import Study

_STUDIES = (
    MATCHED_STUDY,
    PERMUTED_PIXELS_STUDY,
    RECIPE_STUDY,
    PRECISION_STUDY,
    textbook.ACTIVATIONS_STUDY,
    textbook.DROPOUT_STUDY,
    WEIGHT_DECAY_STUDY,
    POLYNOMIAL_STUDY,
    textbook.INITIALIZATION_STUDY,
    SHIFT_STUDY,
    claims.CLAIMS_STUDY,
)


def get_studies() -> dict[str, Study]:
    return {study.name: study for study in _STUDIES}


def find_study(name: str) -> Study:
    if name.lower() not in get_studies():
        raise make_unknown_name_error("study", name, get_studies())
    return get_studies()[name.lower()]
