"""The transformers Trainer resumes from the file that the second release left in a checkpoint."""

import pytest
from release_2_trainer import PIPES, resume
from release_files import write_small_files
from release_replay import load_records

from helpers import run_ranks

pytestmark = pytest.mark.frameworks


@pytest.mark.filterwarnings("ignore")
def test_a_stored_checkpoint_gives_the_recorded_rest(tmp_path):
    write_small_files(tmp_path)
    records = load_records("trainer.json", 2)

    def body(_):
        return {
            name: resume(name, tmp_path, tmp_path / name, records[name]["file"]) for name in PIPES
        }

    # Accelerate keeps its settings for the life of a process, so the Trainer gets its own.
    assert run_ranks(1, body, timeout=200) == [{name: records[name]["rest"] for name in PIPES}]
