"""The stored form of a run: records, migrations, the run directory and checkpoint metadata."""
