"""Starting Python, alone or under torchrun on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

PATHS = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(PATHS), "OMP_NUM_THREADS": "1"}
if sys.platform == "linux":
    ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python(*arguments, cwd=None, **environment):
    """In a process group that is killed if it hangs, so that nothing is left behind."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            return process.communicate(timeout=250)[0], process.returncode
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"It hung:\n{process.communicate()[0]}")


def torchrun(*arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return python("-m", "torch.distributed.run", *address, "--nproc-per-node", 2, *arguments)
