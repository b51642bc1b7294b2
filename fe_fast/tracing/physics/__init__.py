"""Traces a user's physics function into an `Expression`."""

from .trace import trace_physics

__all__ = ["trace_physics"]
