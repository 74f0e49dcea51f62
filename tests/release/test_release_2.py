"""What users stored with the second release still works, and new runs keep their order.

Only `test_a_new_run_gives_the_recorded_order` may be recorded again, as record_release.py tells.
A failure of any other test here means that something which a user has stored would break.
"""

import shutil

import pytest
from release_2_cases import CASES, CASES_WITH_WORKERS
from release_2_files import write_files
from release_2_jobs import JOBS, contents, shards
from release_2_ranks import RANKS, resumable, resume_all
from release_2_retired import RETIRED_CASES
from release_files import RELEASES
from release_replay import assert_all_hold, compare, load_records
from release_resumes import check_resumes, delivered, new_run

pytestmark = pytest.mark.filterwarnings("ignore")

CURRENT_CASES = CASES | CASES_WITH_WORKERS
ALL_CASES = CURRENT_CASES | RETIRED_CASES


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release_2")
    write_files(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def states():
    return load_records("states.json.xz", 2)


def groups(cases):
    return list(dict.fromkeys(name.partition(":")[0] for name in cases))


def chosen(cases, group, stride):
    names = [name for name in cases if name.startswith(f"{group}:")]
    return {name: cases[name] for name in names[::stride]}


def test_the_cases_are_those_that_were_recorded(states):
    assert states.keys() == ALL_CASES.keys()
    assert load_records("jobs.json", 2).keys() == JOBS.keys()


@pytest.mark.parametrize("group", groups(ALL_CASES))
def test_a_stored_state_gives_the_recorded_rest(group, folder, states, pytestconfig):
    stride = 11 if pytestconfig.getoption("--quick") else 1
    assert_all_hold(chosen(ALL_CASES, group, stride), folder, states, check_resumes)


@pytest.mark.exhaustive
@pytest.mark.parametrize("group", groups(CURRENT_CASES))
def test_a_new_run_gives_the_recorded_order(group, folder, states, pytestconfig):
    def check(case, folder, recorded):
        compare("a new run", new_run(case, recorded[0], folder), recorded[1])

    runs = load_records("new_runs.json", 2)
    records = {name: (states[name], run) for name, run in runs.items()}
    stride = 1 if pytestconfig.getoption("--whole-tables") else 5
    assert_all_hold(chosen(CURRENT_CASES, group, stride), folder, records, check)


@pytest.mark.parametrize("ranks", [RANKS, RANKS + 1])
def test_a_checkpoint_of_real_ranks_gives_the_recorded_rest(ranks, folder):
    records = resumable(load_records("ranks.json", 2), ranks)
    outputs = resume_all(ranks, folder, RELEASES[2], records)
    assert {key: delivered(rest) for key, rest in outputs.items()} == {
        (name, how): records[name]["rest"][str(ranks)] for name, how in outputs
    }


@pytest.mark.parametrize("name", JOBS)
def test_a_rerun_keeps_a_jobs_shards_and_writes_what_is_missing(name, folder, tmp_path):
    job, output = JOBS[name], shutil.copytree(folder / "written" / name, tmp_path / "job")
    stored = shards(output)
    job.write_all(folder, output)
    assert stored.items() <= shards(output).items()
    assert (stored == shards(output)) == (job.fate == "finished")
    assert contents(job, output) == load_records("jobs.json", 2)[name]
    assert len(job.read(output)) == len(list(job.read(output)))
