"""The C++ kernel of the SOAP optimiser, which fe_fast/training/soap.py defines in torch."""

import torch
from torch import Tensor

from ..core._compat import is_traced
from ..core.architecture import Architecture
from ..core.operands import make_dense
from ..core.tableaus import EULER
from .cpp import convert_descriptions
from .selection import CPP, get_backend_name


def supports_soap(weight: Tensor) -> bool:
    return get_backend_name() in ("auto", "cpp") and not CPP.get_unsupported_reason(weight, None) and not is_traced()


def take_soap_step(
    architecture: Architecture, weight: Tensor, gradient: Tensor, bases: Tensor, averages: Tensor, **constants: float
) -> tuple[Tensor, Tensor]:
    """Returns the updated `weight` and `averages`."""
    module = CPP.kernel.launcher
    weight, gradient, bases, averages = map(make_dense, (weight, gradient, bases, averages))
    updated_weight, updated_averages = torch.empty_like(weight), torch.empty_like(averages)
    module.take_soap_step(
        convert_descriptions(module, architecture.key, EULER.key, None)[0],
        module.SoapConstants(**constants),
        is_double=weight.dtype is torch.float64,
        n_nets=weight.shape[0],
        threads=torch.get_num_threads(),
        weight=weight.data_ptr(),
        gradient=gradient.data_ptr(),
        bases=bases.data_ptr(),
        averages=averages.data_ptr(),
        updated_weight=updated_weight.data_ptr(),
        updated_averages=updated_averages.data_ptr(),
    )
    return updated_weight, updated_averages
