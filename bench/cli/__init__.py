"""The command-line interface: parses arguments, calls the Python API and prints the results."""
