"""The public ops: validation, shapes and autograd wiring, written once for all backends."""
