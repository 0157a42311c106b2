"""Models that hard-code the CUDA device. Each trains on an NVIDIA GPU in a standard PyTorch loop."""

import torch
from torch import nn

DEVICE = torch.device("cuda")


class Recurrent(nn.Module):
    """Creates its initial state on the device."""

    def __init__(self, outputs, input_size):
        super().__init__()
        self.cell = nn.RNNCell(4 * input_size, 64)
        self.head = nn.Linear(64, outputs)

    def forward(self, images):
        state = torch.zeros(len(images), 64).to(DEVICE)
        for half in images.chunk(2, dim=2):
            state = self.cell(half.flatten(1), state)
        return self.head(state)


class Noisy(nn.Module):
    """Stores an unregistered tensor on the device, and samples noise on the device."""

    def __init__(self, outputs):
        super().__init__()
        self.gain = torch.linspace(0.5, 1.5, 64).cuda()
        self.first = nn.Linear(64, 64)
        self.head = nn.Linear(64, outputs)

    def forward(self, images):
        hidden = self.first(images.cuda().flatten(1)).relu() * self.gain
        if self.training:
            hidden = hidden + 0.1 * torch.randn(hidden.shape, device=DEVICE)
        return self.head(hidden).to(DEVICE)


def build_on_device(outputs):
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, outputs)).to(DEVICE)
