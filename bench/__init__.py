"""Measure the size, speed and accuracy of baseline MLPs, CNNs and your own models.

`__init__.pyi` lists the public names. They are imported on first use, so that `--help` and reading results do not
import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
