"""Default training recipes, and the resolution of the recipe that a trial runs."""
