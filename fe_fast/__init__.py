"""Fused kernels for function encoders over neural ODEs."""

from importlib.metadata import version as _get_version

from .backends.selection import trace_dispatch, use_backend
from .core.tableaus import Tableau
from .data.gaps import GapWarning
from .data.logs import LogError, Trajectory, find_runs, read_log, read_logs
from .dropin.adapters import accelerate
from .evaluation.report import Report
from .evaluation.scoring import evaluate
from .export import export_c, to_casadi
from .forecasting.fit import fit_forecaster
from .forecasting.forecaster import Forecaster
from .models.context_ode import ContextODE
from .models.function_encoder import FunctionEncoder
from .models.neural_ode import NeuralODE
from .models.online import OnlineEstimator
from .ops.grouped_mlp import GroupedMLP
from .ops.increments import increments
from .ops.least_squares import least_squares
from .ops.rollout import rollout
from .ops.sensitivities import sensitivities
from .ops.shooting import group_ranges, multiple_shoot
from .tracing.tracer import UnsupportedModel
from .training.train import train

__version__ = _get_version("fe-fast")

__all__ = [
    "ContextODE",
    "Forecaster",
    "FunctionEncoder",
    "GapWarning",
    "GroupedMLP",
    "LogError",
    "NeuralODE",
    "OnlineEstimator",
    "Report",
    "Tableau",
    "Trajectory",
    "UnsupportedModel",
    "accelerate",
    "evaluate",
    "export_c",
    "find_runs",
    "fit_forecaster",
    "group_ranges",
    "increments",
    "least_squares",
    "multiple_shoot",
    "read_log",
    "read_logs",
    "rollout",
    "sensitivities",
    "to_casadi",
    "trace_dispatch",
    "train",
    "use_backend",
]
