"""Two hosts on this machine: network namespaces joined by a pair of virtual cables."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

ADDRESSES = "10.77.0.1", "10.77.0.2"
# MPICH's default transport would see that the hosts share memory, and bypass the link.
OVER_THE_LINK = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}

# Only the first host gets past LLM().
GENERATE = """
import json, sys
from ranks.jobs import together
from fastdeploy_rocm import LLM

llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
print(together(llm))
"""


@contextmanager
def two_hosts():
    first, second = names = [f"fd-test-{os.getpid()}-{index}" for index in range(2)]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", first], capture_output=True).returncode
    ):
        pytest.skip("network namespaces need iproute2 and root")
    try:
        commands = [
            f"netns add {second}",
            f"link add link0 netns {first} type veth peer name link0 netns {second}",
        ]
        for name, address in zip(names, ADDRESSES, strict=True):
            commands += [f"-n {name} addr add {address}/24 dev link0"]
            commands += [f"-n {name} link set {link} up" for link in ("lo", "link0")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
