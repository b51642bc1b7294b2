"""The backends, and the choice among them."""

import sys

from ..core import architecture, tableaus

# Models that version 0.1 pickled, as `torch.save(model)` does, name their classes under these modules.
sys.modules[f"{__name__}.architecture"] = architecture
sys.modules[f"{__name__}.tableaus"] = tableaus
