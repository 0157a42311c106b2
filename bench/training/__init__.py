"""Training and evaluating one trial."""
