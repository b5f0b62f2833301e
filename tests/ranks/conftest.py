import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from .hosts import OVER_THE_LINK, two_hosts


@pytest.fixture
def start():
    """Starts a command on the host with that index."""
    with two_hosts() as hosts, ExitStack() as stack:

        def on(index, *command, path=None):
            variables = OVER_THE_LINK | {"PYTHONPATH": path or os.pathsep.join(sys.path)}
            process = subprocess.Popen(
                ["ip", "netns", "exec", hosts[index], *map(str, command)],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield on
