"""Runs a command, and turns its failure into one line and an exit status."""

import gc
import os
import signal
import sys

from .terminal import report


def main() -> int:
    # The default action ends the process at once, inside a kernel or a download too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Imports make many objects and no garbage, and would be searched again and again.
    gc.set_threshold(50_000)
    # Imported only now, so that the same holds while they load.
    from .flags import with_dashes
    from .parser import build_parser

    arguments = build_parser().parse_args(with_dashes(sys.argv[1:]))
    try:
        return arguments.run(arguments)
    except BrokenPipeError:
        # Or the last flush fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ImportError, MemoryError) as error:
        report(error)
        return 1
