"""Run a training script until an optimizer step, leave a mark, and wait there to be killed.

stall_at_step.py STEP MARKS SCRIPT [ARGUMENT...]
"""

import os
import runpy
import sys
import threading
from itertools import count
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

if __name__ == "__main__":
    _, step, marks, *sys.argv = sys.argv
    steps = count(1)

    def stall(*_):
        if next(steps) == int(step):
            Path(marks, f"stalled{os.environ['RANK']}").touch()
            threading.Event().wait()

    register_optimizer_step_post_hook(stall)
    runpy.run_path(sys.argv[0], run_name="__main__")
