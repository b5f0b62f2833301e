"""Every op on a GPU against the CPU's kernel: a quick check at first use, and a timed one."""
