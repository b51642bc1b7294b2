"""Errors of `train` and `adapt` with default settings. Each study maps a seed to named figures."""
