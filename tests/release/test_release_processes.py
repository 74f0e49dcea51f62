"""The pins that need real workers or real ranks."""

import pytest
import torch.distributed.checkpoint as dcp
from release_files import FIXTURES, write_small_files
from release_orders import ORDERS_WITH_PROCESSES, summarise_orders
from release_ranks import PIPES, RANKS, finish, make_loader
from release_replay import assert_all_hold, load_records, with_new_runs
from release_scenarios import SCENARIOS_WITH_WORKERS
from release_stages import SHUFFLES
from release_table import Row

import shardpipes as sp
from helpers import flat, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def folder(tmp_path):
    write_small_files(tmp_path)
    return tmp_path


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_table(shuffle, folder):
    table = with_new_runs("table.json.xz")
    rows = [row for row in map(Row.named, table) if row.shuffle == shuffle and row.workers]
    assert_all_hold({row.name: row.case() for row in rows}, folder, table)


def test_scenarios(folder):
    assert_all_hold(SCENARIOS_WITH_WORKERS, folder, with_new_runs("scenarios.json.xz"))


def test_orders(folder):
    recorded = with_new_runs("orders.json")
    expected = {name: recorded[name] for name in ORDERS_WITH_PROCESSES}
    assert summarise_orders(ORDERS_WITH_PROCESSES, folder) == expected


@pytest.mark.parametrize("name", PIPES)
def test_a_distributed_checkpoint_loads(name, folder):
    def body(rank):
        loader = make_loader(name, folder)
        dcp.load({"loader": loader}, checkpoint_id=FIXTURES / f"dcp_{name}")
        return finish(loader, loader)

    assert run_ranks(RANKS, body) == load_records("ranks.json")[name]["outputs"]


@pytest.mark.parametrize("name", PIPES)
def test_a_gathered_state_loads(name, folder):
    recorded = load_records("ranks.json")[name]

    def body(rank):
        resumed = make_loader(name, folder)
        resumed.load_state_dict(recorded["gathered"])
        return finish(resumed, resumed)

    assert run_ranks(RANKS, body) == recorded["outputs"]


@pytest.mark.parametrize("name", PIPES)
def test_a_distributed_checkpoint_resumes_on_three_ranks(name, folder):
    def rest(rank):
        loader = make_loader(name, folder)
        loader.load_state_dict(sp.gathered_state(FIXTURES / f"dcp_{name}"))
        return flat(list(loader))

    assert sorted(flat(run_ranks(3, rest))) == sorted(flat(run_ranks(RANKS, rest)))
