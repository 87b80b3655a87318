"""Positive numbers and matrices, and the flat spaces around them."""
