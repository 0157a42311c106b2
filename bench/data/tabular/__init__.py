"""Reading table files, inferring their schema and split, and encoding their columns as features."""
