"""`on_error="skip"` may leave out any sample, but not all of them."""

import pytest

import shardpipes as sp
from helpers import flat, simulate

pytestmark = pytest.mark.filterwarnings("ignore:shardpipes. (skipped|this worker skipped)")
ALL_FAILED = "every sample failed.*invalid literal"


def parsed(texts, counted=True):
    source = sp.source(texts if counted else lambda: iter(texts))
    return source.sharding_filter().map(int, on_error="skip")


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("layout", [(1, 1), (2, 3), (8, 1)])
def test_a_pass_raises_only_if_no_worker_has_a_good_sample(layout, counted):
    with pytest.raises(sp.DataError, match=ALL_FAILED):
        simulate(parsed(["x"] * 5, counted), *layout)
    for good in range(5):
        texts = ["7" if place == good else "x" for place in range(5)]
        assert flat(simulate(parsed(texts, counted), *layout)) == [7]
    assert flat(simulate(parsed([], counted), *layout)) == []


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"lanes": 3}])
def test_loaders_raise_if_every_sample_fails(options):
    with pytest.raises(sp.DataError, match=ALL_FAILED):
        list(sp.DataLoader(parsed(["x"] * 9), 2, **options))
    assert flat(list(sp.DataLoader(parsed([*"xxxx7xxxx"]), 2, **options))) == [7]


def test_one_workers_file_may_be_all_bad(tmp_path):
    for name, line in (("a", "oops\n"), ("b", "1234\n")):
        (tmp_path / f"{name}.jsonl").write_text("1\n" * (name == "b") + line * 500)
    pipe = sp.read_lines(tmp_path / "*.jsonl").sharding_filter(by="file")
    assert len(flat(simulate(pipe.map(int, on_error="skip"), 2, 1))) == 501
    with pytest.raises(sp.DataError, match=r"every sample failed.*a\.jsonl"):
        list(sp.read_jsonl(tmp_path / "a.jsonl", on_error="skip"))


def test_a_resume_may_find_only_bad_samples_left():
    sp.testing.assert_resumable(lambda: parsed([*"12xxxxx"]))
    assert sp.audit(parsed([*"1xxx"]), world_size=1, num_workers=4).ok


def test_an_endless_pipe_of_failures_does_not_hang():
    with pytest.raises(sp.DataError, match=ALL_FAILED):
        next(iter(sp.source(["x"]).cycle().map(int, on_error="skip")))
