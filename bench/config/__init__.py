"""Definitions of options, recipes, execution modes, tasks, metrics and trial specifications."""
