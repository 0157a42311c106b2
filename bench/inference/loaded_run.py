"""The run object of the Python API, with DataFrames, trained models and a notebook representation."""

from typing import TYPE_CHECKING

from bench.analysis.frames import Run
from bench.config.options import ModelReference
from bench.workers.startup import defer_sigint

if TYPE_CHECKING:
    from bench.inference.trained_model import TrainedModel


class LoadedRun(Run):
    """A `Run` that can also load its trained models. In a notebook, it is displayed as its findings and tables.

    `bench.run`, `bench.study` and `bench.load` return this class. It has all attributes and properties of `Run`.
    """

    def model(
        self, name: ModelReference | None = None, device: str = "auto", code: ModelReference | None = None
    ) -> "TrainedModel":
        """Load a trained model from the run's checkpoints.

        A run stores no code. In a later process, a model that was defined in Python must be passed again, either as
        `name` or as `code`.

        Args:
            name: The model's name in the run, or its function, class, `nn.Module` or FILE.py:NAME. Required if the run
                has several neural networks.
            device: The device on which to predict: "auto", "cpu", "cuda[:N]" or "mps".
            code: The function, class, `nn.Module` or FILE.py:NAME that defines the model `name`.

        Returns:
            The model's configuration and seed with the best validation score.

        Raises:
            BadInputError: If `name` is unknown or ambiguous, a checkpoint is missing or corrupt, or the model's code is
                unavailable or computes different outputs than in the run.
        """
        with defer_sigint():
            from bench.device import resolve_device
            from bench.inference.trained_model import TrainedModel, restore_model

        return TrainedModel(restore_model(self, name, code), resolve_device(device))

    def _repr_html_(self) -> str:
        from bench.reporting.summary import render_notebook_html

        return render_notebook_html(self)
