"""An MLP for tabular data.

python -m bench run --models mlp-table --dataset homes.csv --target price

The piecewise-linear embedding of numbers follows Gorishniy et al. ("On Embeddings for Numerical Features in Tabular
Deep Learning", 2022), and the learned scale on each input follows RealMLP (Holzmüller et al., 2024).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bench import Dropout, ModelEntry, Recipe


class NumberEmbedding(nn.Module):
    """Embeds each numeric feature as `curves` learned piecewise-linear functions with knots at its quantiles.

    The embedding lets a hidden unit respond to a threshold on the feature.
    """

    positions: Tensor
    centres: Tensor
    slopes: Tensor

    def __init__(self, positions: Sequence[int], bins: int, curves: int) -> None:
        super().__init__()
        feature_count = len(positions)
        self.register_buffer("positions", torch.tensor(positions))
        self.register_buffer("centres", torch.zeros(feature_count, 1, bins))
        self.register_buffer("slopes", torch.ones(feature_count, 1, bins))
        self.weight = nn.Parameter(0.1 * torch.randn(feature_count, bins, curves) / math.sqrt(bins))

    def fit_bins(self, rows: Tensor) -> None:
        quantile_levels = torch.linspace(0, 1, self.weight.shape[1] + 1)
        edges = rows[:, self.positions].quantile(quantile_levels, dim=0).T[:, None]
        widths = edges.diff()
        self.centres.copy_(edges[..., :-1] + widths / 2)
        # A bin between equal quantiles is empty, so its slope is 0.
        self.slopes.copy_(torch.where(widths > 1e-4, 1 / widths, 0))

    def forward(self, rows: Tensor) -> Tensor:
        numbers = rows.index_select(1, self.positions).T[:, :, None]  # (feature, batch, 1)
        bin_encoding = (numbers - self.centres).mul_(self.slopes).clamp_(-0.5, 0.5)  # (feature, batch, bin)
        return (bin_encoding @ self.weight).transpose(0, 1).flatten(1)


class TableMlp(nn.Module):
    """An MLP for tables. Categorical inputs are one-hot, so the weight columns of the first layer embed them."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        outputs: int,
        number_inputs: Sequence[int] | None = None,
        width: int = 128,
        depth: int = 3,
        dropout: float = 0.1,
        bins: int = 24,
        curves: int = 4,
    ) -> None:
        super().__init__()
        in_features = math.prod(input_shape)
        numeric_indices = range(in_features) if number_inputs is None else number_inputs
        self.embedding = NumberEmbedding(numeric_indices, bins, curves) if numeric_indices else None
        in_features += curves * len(numeric_indices)
        self.scale = nn.Parameter(torch.ones(in_features))
        # ReLU had the better validation metric for regression, and GELU for classification.
        activation = nn.ReLU if outputs == 1 else nn.GELU
        self.layers = nn.Sequential()
        for _ in range(depth):
            self.layers.extend([nn.Linear(in_features, width), activation(), Dropout(dropout)])
            in_features = width
        self.head = nn.Linear(in_features, outputs)

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(1)
        if self.embedding:
            rows = torch.cat([rows, self.embedding(rows)], 1)
        return self.head(self.layers(rows * self.scale))


def initialise(model: TableMlp, rows: Tensor) -> None:
    if model.embedding:
        model.embedding.fit_bins(rows.flatten(1))


TUNED = Recipe(
    epochs=60,
    max_steps=10_000,
    batch_size=256,
    min_steps=8,
    optimizer="muon",
    muon_on="matrices",
    lr=0.005,
    muon_lr=0.03,
    momentum=0.9,
    # Strong decay keeps the numeric embeddings near zero unless they reduce the loss.
    weight_decay=2.0,
    muon_decay=0.3,
    schedule="linear",
    hold=0.3,
    label_smoothing=0.1,
    keep="lowest-loss",
)

MLP_TABLE = ModelEntry(
    name="mlp-table",
    build=TableMlp,
    description="An MLP for tables, with embeddings of numbers and categories",
    recipes={"tuned": TUNED},
    tables_only=True,
    initialise=initialise,
)
