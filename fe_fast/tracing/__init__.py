"""Determines whether a user's module computes the same function as a fused op."""
