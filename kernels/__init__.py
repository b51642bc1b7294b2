"""The Triton kernels and their launchers, installed as `fe_fast.kernels`. They import only `fe_fast.core`.

`forward.py` and `backward.py` hold the integration kernels. Both get their MLP from one of three layout modules,
`resident.py`, `streamed.py` and `register.py`, which define the same functions.
"""
