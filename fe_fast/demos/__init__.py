"""End-to-end demos, run by `fe-fast demo`."""
