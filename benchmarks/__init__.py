"""Benchmarks of fe_fast against its peers."""
