"""Measures a model's prediction error."""
