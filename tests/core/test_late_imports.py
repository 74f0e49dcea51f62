"""A program imports only the parts of the package that it uses, and each of them only once."""

import ast
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardpipes as sp
from shardpipes import late

START = """
import random, sys
import torch

before = set(sys.modules)

def loaded(names):
    new = {name.removeprefix("shardpipes.") for name in sys.modules.keys() - before}
    return new.intersection(names.split())
"""

SIMPLE_PROGRAM = """
import shardpipes as sp

rare = "urllib3 fsspec torchdata pyarrow PIL datapipes datasets auditing writing showing.reprs"
assert not (found := loaded(f"{rare} stages plan sources formats loader storage.store")), found
assert set(sp.__all__) <= set(dir(sp))

states = random.getstate(), torch.get_rng_state().tolist()
assert len(next(iter(sp.DataLoader(sp.source(range(9)).shuffle().sharding_filter(), 2)))) == 2
assert not (found := loaded(f"{rare} readers")), found
assert len(next(iter(sp.DataLoader(sp.read_lines(sys.argv[1]).shuffle(), 2)))) == 2
assert not (found := loaded(rare)), found

from shardpipes import *

assert loaded(rare) == {"datapipes", "datasets", "auditing", "writing"}
assert repr(source([1])) == "<Pipe (1 item): source(list)>"
assert states == (random.getstate(), torch.get_rng_state().tolist())

def keep(item):
    return item

next(open_at_exit := iter(sp.DataLoader(sp.source(range(9)).sharding_filter().map(keep))))
"""

PIPES_ONLY_IN_WORKERS = """
import shardpipes as sp

class Lines(torch.utils.data.IterableDataset):
    def __iter__(self):
        inherited = set(sys.modules)
        yield from sp.read_lines(sys.argv[1]).shuffle().sharding_filter()
        imported = [name for name in sys.modules.keys() - inherited if "shardpipes" in name]
        assert imported == [], imported

loader = torch.utils.data.DataLoader(Lines(), None, num_workers=1, multiprocessing_context="fork")
first, second = list(loader), list(loader)
assert first != second and sorted(first) == sorted(second)
"""

# It follows the program above, which saves importing torch once more.
LIBRARIES_OF_WORKERS = """
def imported_by_a_worker(pipe, use=lambda item: item):
    def imported(item):
        use(item)
        return {name.split(".")[0] for name in sys.modules.keys() - inherited}

    os.register_at_fork(after_in_child=lambda: inherited.update(sys.modules))
    loader = sp.DataLoader(pipe, None, collate_fn=imported, num_workers=1, **FORK)
    return set().union(*loader) & {"PIL", "pandas", "pyarrow", "shardpipes", "urllib3"}

import os
from pathlib import Path
from shardpipes.datapipes.iter import IterableWrapper

FORK, inherited, folder = {"multiprocessing_context": "fork"}, set(), Path(sys.argv[1]).parent
assert not loaded("PIL pandas pyarrow urllib3")
assert not (found := imported_by_a_worker(sp.datasets.ImageFolder(folder / "images"))), found
assert not (found := imported_by_a_worker(sp.read_parquet(folder / "rows.parquet"))), found
IterableWrapper([]).read_from_http()
assert not loaded("urllib3")
assert not imported_by_a_worker(sp.source([1]), lambda item: __import__("urllib3"))
"""


@pytest.mark.parametrize(
    "program",
    [SIMPLE_PROGRAM, PIPES_ONLY_IN_WORKERS + LIBRARIES_OF_WORKERS],
    ids=["simple", "workers"],
)
def test_a_new_interpreter_imports_only_what_it_needs_and_workers_inherit_it(program, tmp_path):
    (tmp_path / "images" / "cat").mkdir(parents=True)
    Image.new("RGB", (4, 2)).save(tmp_path / "images" / "cat" / "0.png")
    pq.write_table(pa.table({"id": range(9)}), tmp_path / "rows.parquet")
    (path := tmp_path / "lines.txt").write_text("\n".join(map(str, range(50))))
    command = [sys.executable, "-c", START + program, path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr


@pytest.mark.parametrize("package", [sp, sp.formats])
def test_type_checkers_see_the_same_names_as_a_program(package):
    tree = ast.parse(Path(package.__file__).read_text())
    declared = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            exec(ast.unparse(node), declared)
    for name in package.__all__:
        assert getattr(package, name) is declared[name]
        assert name in dir(package)
    with pytest.raises(AttributeError, match=f"'{package.__name__}' has no attribute 'absent'$"):
        _ = package.absent


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_fork_waits_for_an_import_in_another_thread(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.2)\nvalue = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = late.Module("slow_to_import")
    thread = threading.Thread(target=lambda: module.value)
    thread.start()
    while "slow_to_import" not in sys.modules:
        time.sleep(0.001)
    if not (child := os.fork()):
        os._exit(0 if hasattr(sys.modules["slow_to_import"], "value") else 1)
    thread.join()
    del sys.modules["slow_to_import"]
    assert os.waitpid(child, 0)[1] == 0
