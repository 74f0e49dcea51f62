"""The release's states still load, and what follows them is what followed them then."""

import shutil

import pytest
from release_files import write_large_files, write_small_files
from release_limits import LIMITS
from release_replay import assert_all_hold, check, with_new_runs
from release_scenarios import SCENARIOS
from release_sources import SOURCES
from release_stages import SHUFFLES, STAGES
from release_table import Row

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    write_small_files(folder)
    write_large_files(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def table():
    return with_new_runs("table.json.xz")


def assert_rows_hold(table, shuffle, folder, stride=1):
    rows = [row for row in map(Row.named, table) if row.shuffle == shuffle and not row.workers]
    assert_all_hold({row.name: row.case() for row in rows[::stride]}, folder, table)


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_table(shuffle, table, folder, pytestconfig):
    assert_rows_hold(table, shuffle, folder, 8 if pytestconfig.getoption("--quick") else 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_further_table(shuffle, folder, pytestconfig):
    stride = 1 if pytestconfig.getoption("--whole-tables") else 5
    assert_rows_hold(with_new_runs("further_table.json.xz"), shuffle, folder, stride)


def test_every_source_shuffle_and_stage_was_recorded(table):
    rows = list(map(Row.named, table))
    assert {row.source for row in rows} >= set(SOURCES)
    assert {row.shuffle for row in rows} == set(SHUFFLES)
    assert {row.stage for row in rows} == set(STAGES)


@pytest.mark.exhaustive
def test_scenarios(folder):
    assert_all_hold(SCENARIOS, folder, with_new_runs("scenarios.json.xz"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LIMITS)
def test_default_sizes_and_limits(name, folder):
    check(LIMITS[name], folder, with_new_runs("limits.json")[name])
