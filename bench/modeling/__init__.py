"""Building, probing, transforming and summarizing models."""
