"""Reads recorded logs as trajectories on a uniform time grid."""

from .directories import find_runs
from .reader import read_log, read_logs
from .tables import LogError
from .trajectory import Dropout, LogReport, Segment, Trajectory

__all__ = ["Dropout", "LogError", "LogReport", "Segment", "Trajectory", "find_runs", "read_log", "read_logs"]
