"""Dataset loading, decoding, caching and splitting."""
