"""A seed still gives the release's order, where there is no state to load."""

import pytest
from release_files import write_small_files
from release_orders import ORDERS, summarise_orders
from release_replay import with_new_runs

pytestmark = pytest.mark.filterwarnings("ignore")


def test_orders(tmp_path):
    write_small_files(tmp_path)
    recorded = with_new_runs("orders.json")
    assert summarise_orders(ORDERS, tmp_path) == {name: recorded[name] for name in ORDERS}
