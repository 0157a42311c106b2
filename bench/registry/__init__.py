"""Resolving model and dataset names to registry entries."""
