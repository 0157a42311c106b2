"""Planning, resuming and executing a run."""
