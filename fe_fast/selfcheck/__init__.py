"""The child process that checks and times GPU kernels. `backends/check_process.py` starts it."""
