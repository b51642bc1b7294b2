"""`python -m fe_fast` is the `fe-fast` command, for launchers such as `torchrun -m`."""

from .cli import main

main()
