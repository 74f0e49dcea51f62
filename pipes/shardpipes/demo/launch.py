"""Starting the demo under torchrun, on loopback."""

import os
import socket
import subprocess
import sys

RANKS = 2


def launch(epochs: int) -> int:
    """Run the demo on a free local port, and return its exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
        *("-m", "shardpipes.demo.train", str(epochs)),
    ]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, **os.environ}
    return subprocess.run(command, env=environment, check=False).returncode
