"""Predictions from the latest few measurements, with a model of the errors that remain after adapting."""
