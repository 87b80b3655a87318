"""Distributions, under the Fisher metric."""
