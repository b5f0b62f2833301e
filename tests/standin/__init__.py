"""Host stand-ins for HIP and RCCL, under which the real ROCm back end runs without a GPU."""
