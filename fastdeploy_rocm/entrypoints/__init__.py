"""The Python API, the command line and the benchmarks."""
