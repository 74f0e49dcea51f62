"""Starting the demo's first half under torchrun, on loopback."""

import os
import socket
import subprocess
import sys

RANKS = 2


def launch(epochs: int) -> int:
    """Train the classifier on a free local port, and return its exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
        *("-m", "shardpipes.demo.train", str(epochs)),
    ]
    return subprocess.run(command, env=rank_environment(), check=False).returncode


def rank_environment() -> dict[str, str]:
    """This process's environment, with the defaults that keep a rank on loopback and one thread."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, **os.environ}
