"""The job of every gate. Both sides run this file from the working tree, so it imports nothing of `bench`."""

import importlib


def create_workload(factory_name, *arguments):
    return getattr(importlib.import_module("gated_workloads"), factory_name)(*arguments)
