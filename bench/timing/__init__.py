"""The timing engine: interleaved measurement of benchmark targets in fresh processes."""
