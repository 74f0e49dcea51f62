"""Random pipes on real ranks. `fuzz_run.py --ranks` does the same with fresh seeds."""

import pytest
from fuzz_groups import kept_groups
from test_random_pipes import assert_promises_hold


@pytest.mark.exhaustive
@pytest.mark.parametrize(("processes", "floor"), [(False, 5), (True, 1)])
def test_real_ranks_level_and_resume_random_pipes(processes, floor):
    floors = dict.fromkeys(("batches_changed_hands", "other_layout_resume"), floor)
    with kept_groups():
        assert_promises_hold(range(80), floors, processes, ranks=True)
