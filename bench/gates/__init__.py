"""Regression detection for speed, size and accuracy: `check`, `history`, `compare` and the pytest fixture."""
