"""Compute scores, throughputs and confidence intervals from stored records. This package does not import torch."""
