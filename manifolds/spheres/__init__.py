"""Vectors of a fixed length, alone or side by side."""
