"""Presenting results: the HTML report, the CSV files and the summary."""
