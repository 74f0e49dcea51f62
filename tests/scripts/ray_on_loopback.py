"""Run a script on a Ray cluster that can reach nothing but loopback.

ray_on_loopback.py [--no-ray] SCRIPT [ARGUMENT...], in a network namespace, with a temporary HOME.
With --no-ray the script starts Ray itself, and gives each node the `node_options`.
"""

import os
import runpy
import socket
import sys
from pathlib import Path


def interfaces_that_are_up():
    import psutil

    return [name for name, stats in psutil.net_if_stats().items() if stats.isup]


def node_options():
    """No dashboard, and no accelerators, as Ray asks a cloud's servers about some of them."""
    from ray._private.accelerators import get_all_accelerator_resource_names

    return {
        "include_dashboard": False,
        "num_gpus": 0,
        "resources": {name: 0 for name in get_all_accelerator_resource_names() if name != "GPU"},
        "object_store_memory": 100 << 20,
    }


if __name__ == "__main__":
    if interfaces_that_are_up() != ["lo"]:
        sys.exit(f"only lo may be up, but there are {socket.if_nameindex()}")
    # Without this file, Ray asks the clouds' metadata addresses where it is.
    if not Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists():
        sys.exit("HOME has no ray_bootstrap_config.yaml")

    import ray

    if sys.argv[1] == "--no-ray":
        del sys.argv[1]
    else:
        ray.init(address="local", _node_ip_address="127.0.0.1", num_cpus=4, **node_options())
    try:
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        ray.shutdown()
