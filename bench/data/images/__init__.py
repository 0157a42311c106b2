"""Decoding of image datasets into a single pixel array."""
