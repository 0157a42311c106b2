"""Worker processes that isolate model code from the caller."""
