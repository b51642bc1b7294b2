"""Models outside PyTorch: C source and CasADi functions."""

from .c_files import export_c
from .casadi_function import to_casadi

__all__ = ["export_c", "to_casadi"]
