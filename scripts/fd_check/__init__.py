"""The parts of check_rocm.py."""
