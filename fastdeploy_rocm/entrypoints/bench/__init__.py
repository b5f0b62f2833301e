"""Benchmarks that report speed as a share of the machine's limits."""
