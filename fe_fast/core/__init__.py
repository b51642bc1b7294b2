"""Descriptions of nets, methods and calls. Every other layer imports them, and they import none."""
