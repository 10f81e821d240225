"""Holds the code that the benchmark scripts share."""
