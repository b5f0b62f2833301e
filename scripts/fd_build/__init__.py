"""How the native libraries are compiled. setup.py and check_rocm.py share it."""
