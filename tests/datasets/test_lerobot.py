"""`sp.datasets.LeRobot`, on a folder that LeRobot wrote; see record_lerobot.py."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from record_lerobot import FIXTURE, WINDOWS

import shardpipes as sp
from helpers import run_ranks
from hub_server import hub_server, next_run, offline
from shardpipes.datasets import LeRobot

ARM = FIXTURE / "arm"
STATE = FIXTURE.parent / "state_lerobot.json"
TOP, SIDE, WRIST = (f"observation.images.{name}" for name in ("top", "side", "wrist"))
EPISODES, SECOND_VIDEO = (
    "meta/episodes/chunk-000/file-000.parquet",
    f"videos/{TOP}/chunk-000/file-001.mp4",
)
with np.load(FIXTURE / "items.npz") as stored:
    ITEMS = dict(stored)


@pytest.fixture
def arm(tmp_path):
    return shutil.copytree(ARM, tmp_path / "my arm [1]")


@pytest.fixture
def hub():
    with hub_server() as hub:
        hub.commit("owner/arm", ARM, ref="v3.0")
        yield hub


def checked(samples):
    """Compare samples with those of LeRobot's own class, and return their indices."""
    indices = []
    for sample in samples:
        assert sample.keys() == ITEMS.keys()
        indices.append(index := int(sample["index"]))
        for name, values in ITEMS.items():
            np.testing.assert_array_equal(sample[name], values[index], name, strict=name != "task")
    return indices


def edit_info(folder, change):
    info = json.loads((folder / "meta/info.json").read_text())
    change(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


def edit_column(path, name, values):
    table = pq.read_table(path)
    column = pa.array(values, table[name].type)
    pq.write_table(table.set_column(table.column_names.index(name), name, column), path)


def loader_of(name, **options):
    pipe = LeRobot(name, windows=WINDOWS, shuffle=True, seed=3)
    return sp.DataLoader(pipe, batch_size=2, collate_fn=list, **options)


def flat(batches):
    return [sample for batch in batches for sample in batch]


def saved_midway(loader):
    batches = iter(loader)
    first = checked(next(batches) + next(batches))
    return first, loader.state_dict()


def test_samples_equal_those_of_lerobot(arm):
    pipe = LeRobot(arm, windows=WINDOWS)
    assert checked(pipe) == list(range(len(pipe))) == list(range(18))
    assert checked([pipe[15], pipe[-1], pipe[4]]) == [15, 17, 4]
    assert pipe.info["fps"] == 30
    assert pipe.stats["action"]["max"] == [17, 17.125]


def test_without_windows_a_sample_is_one_frame():
    samples = list(LeRobot(ARM))
    assert samples[0].keys() == {name for name in ITEMS if not name.endswith("_is_pad")}
    for name, steps in WINDOWS.items():
        own = np.stack([sample[name] for sample in samples])
        np.testing.assert_array_equal(own, ITEMS[name][:, steps.index(0)], strict=True)


def test_any_feature_may_have_a_window():
    windows = {"timestamp": [-1, 1], "episode_index": [9], "task_index": [0, 9], SIDE: [1]}
    sample = LeRobot(ARM, windows=windows)[5]
    assert sample["timestamp"].tolist() == ITEMS["timestamp"][5:7].tolist()
    assert sample["timestamp_is_pad"].tolist() == [True, False]
    assert sample["task"] == ["öffne die Tür"] * 2
    np.testing.assert_array_equal(sample[SIDE], ITEMS[SIDE][6:7], strict=True)
    np.testing.assert_array_equal(sample[TOP], ITEMS[TOP][5, 2])


def test_other_cameras_are_not_needed_and_a_window_has_one_box(arm):
    shutil.rmtree(arm / "videos" / SIDE)
    windows = {TOP: [0, -9], WRIST: [0, -9]}
    pipe = LeRobot(arm, windows=windows, cameras=[TOP, WRIST], image_size=(8, 6), crop="random")
    loader = sp.DataLoader(pipe, batch_size=18)
    [first], [second] = loader, loader
    starts = first["frame_index"] == 0
    for camera in windows:
        assert first[camera].shape == (18, 2, 3, 8, 6)
        assert SIDE not in first
        assert torch.equal(first[camera][starts, 0], first[camera][starts, 1])
        assert not torch.equal(first[camera], second[camera])
    assert not {TOP, SIDE, WRIST} & LeRobot(arm, cameras=[])[0].keys()


def test_named_task_columns_subtasks_and_nan_in_statistics(arm):
    tasks = {"task": ["c", "b", "a"], "task_index": [2, 1, 0]}
    pq.write_table(pa.table(tasks), arm / "meta/tasks.parquet")
    pq.write_table(
        pa.table({"subtask_index": [0], "subtask": ["s"]}), arm / "meta/subtasks.parquet"
    )
    for path in arm.glob("data/*/*"):
        table = pq.read_table(path)
        pq.write_table(table.append_column("subtask_index", [[0] * len(table)]), path)
    edit_info(arm, lambda info: info["features"].update(subtask_index={"dtype": "int64"}))
    (arm / "meta/stats.json").write_text('{"action": {"std": [NaN]}}', "utf-8-sig")
    pipe = LeRobot(arm)
    assert (pipe[0]["task"], pipe[17]["task"], pipe[0]["subtask"]) == ("a", "c", "s")
    assert np.isnan(pipe.stats["action"]["std"][0])


def test_images_of_depths_keep_their_values(arm):
    Image.fromarray(np.full((6, 8), 4000, np.uint16)).save(png := arm / "depth.png")
    edit_column(arm / "data/chunk-000/file-000.parquet", WRIST, [{"bytes": png.read_bytes()}] * 7)
    edit_info(arm, lambda info: info["features"][WRIST].update(info={"is_depth_map": True}))
    assert LeRobot(arm, image_size=2)[0][WRIST].tolist() == [[[4000, 4000]] * 2]


@pytest.mark.parametrize("key", ["place", lambda row: row["episode_index"]])
@pytest.mark.parametrize("windows", [None, WINDOWS])
def test_random_split_keeps_episodes_whole(key, windows):
    pipe = LeRobot(ARM, windows=windows, shuffle=True)
    one, other = map(list, pipe.random_split([1, 1], seed=1, key=key))
    assert one
    assert other
    assert sorted(row["index"] for row in one + other) == list(range(18))
    assert not {row["episode_index"] for row in one} & {row["episode_index"] for row in other}


@pytest.mark.parametrize("crop", [None, "random"])
def test_a_split_by_key_sees_the_task_and_decodes_only_its_own_frames(arm, crop):
    def subsets():
        pipe = LeRobot(arm, windows=WINDOWS, shuffle=True, image_size=4, crop=crop)
        return pipe.random_split([1, 1], seed=3, key=lambda row: (row["task"], TOP in row))

    one, other = map(list, subsets())
    assert not {row["task"] for row in one} & {row["task"] for row in other}
    assert sorted(row["index"] for row in one + other) == list(range(18))
    assert one[0][TOP].shape == (3, 3, 4, 4)
    ends = [9.0 if episode in {row["episode_index"] for row in one} else 0 for episode in range(4)]
    edit_column(arm / EPISODES, f"videos/{TOP}/to_timestamp", ends)
    intact, damaged = subsets()
    assert len(list(intact)) == len(one)
    with pytest.raises(sp.DataError, match="outside the episode"):
        list(damaged)


def test_skip_suggests_a_split_that_the_user_can_write():
    with pytest.raises(sp.PipeOrderError, match=r"'episode_index' together, with\n +.random_split"):
        LeRobot(ARM).skip(5)


def test_ranks_share_an_epoch_and_spawned_workers_resume_it():
    outcomes = run_ranks(2, lambda rank: saved_midway(loader_of(ARM, num_workers=2)))
    loader = loader_of(ARM, num_workers=1, multiprocessing_context="spawn")
    loader.load_state_dict(outcomes[0][1])
    assert sorted(outcomes[0][0] + outcomes[1][0] + checked(flat(loader))) == list(range(18))


def test_a_stored_state_resumes_in_its_order():
    stored, loader = json.loads(STATE.read_text()), loader_of(ARM)
    loader.load_state_dict(stored["state"])
    assert checked(flat(loader)) == stored["rest"]
    other = sp.DataLoader(LeRobot(ARM, windows=WINDOWS | {TOP: [0]}, shuffle=True, seed=3))
    with pytest.raises(sp.StateError, match="does not fit this pipe"):
        other.load_state_dict(stored["state"])


def test_torchs_loader_explain_and_audit():
    pipe = LeRobot(ARM, windows=WINDOWS)
    batches = torch.utils.data.DataLoader(pipe, 4, shuffle=True, num_workers=2, collate_fn=list)
    order = checked(flat(batches))
    assert sorted(order) == list(range(18)) != order
    assert "decode" in str(pipe.explain())
    assert sp.audit(LeRobot(ARM, windows=WINDOWS, shuffle=True), world_size=2, num_workers=2).ok


def test_the_hub_gives_the_tag_downloads_each_video_once_and_works_offline(hub):
    hub.commit("owner/arm", {"README.md": "The branch has other files."})
    assert sorted(checked(flat(loader_of("owner/arm", num_workers=2)))) == list(range(18))
    videos = [call.path for call in hub.calls if call.path.endswith(".mp4")]
    assert len(videos) == len({*videos}) == 4
    assert hub.count("api") == 2
    next_run()
    with offline():
        assert len(checked(LeRobot("owner/arm", windows=WINDOWS))) == 18


@pytest.mark.parametrize("values", [[0] * 19 + [1] * 21, [0] * 39 + [None], [7] * 10 + [-2] * 30])
def test_statistics_stand_in_only_for_row_groups_of_one_value(hub, tmp_path, values):
    def pads(path):
        try:
            pipe = sp.read_parquet(path).windows({"run": [1]}, within="run")
            return [row["run_is_pad"].item() for row in pipe]
        except sp.DataError as error:
            return str(error).rpartition(", which")[2]

    for name, own in (("a", [5] * 20), ("b", values)):
        pq.write_table(pa.table({"run": own}), tmp_path / f"{name}.parquet", row_group_size=2)
    hub.commit("owner/runs", tmp_path)
    assert pads("hf://datasets/owner/runs") == pads(tmp_path)


def test_the_start_takes_no_request_for_each_episode(hub, arm):
    episodes, noise = np.arange(60), np.random.default_rng(0).random((120, 300)).tolist()
    rows = {
        "episode_index": episodes.repeat(2),
        "timestamp": [0, 0.1] * 60,
        "task_index": [0] * 120,
    }
    shutil.rmtree(arm / "data/chunk-000")
    pq.write_table(table := pa.table(rows | {"x": noise}), arm / "data/0.parquet", row_group_size=2)
    lengths = pa.table({"episode_index": episodes, "length": [2] * 60, "stats": noise[:60]})
    pq.write_table(lengths, arm / EPISODES, row_group_size=2)
    features = {name: {"dtype": "float64"} for name in table.column_names}
    info_with(features=features, total_frames=120)(arm)
    hub.commit("owner/long", arm, ref="v3.0")
    pipe = LeRobot("owner/long", windows={"x": [1]})
    assert len(pipe) == 120
    assert len(hub.calls) < 20
    assert [row["x_is_pad"].item() for row in pipe] == [False, True] * 60


@pytest.mark.parametrize("key", ["place", lambda row: row["task"]])
def test_a_state_of_a_subset_goes_back_to_its_commit(hub, arm, key):
    def loader():
        pipe = LeRobot("owner/arm", windows=WINDOWS, shuffle=True)
        train, _ = pipe.random_split([3, 1], seed=2, key=key)
        return sp.DataLoader(train, batch_size=2, collate_fn=list)

    whole, (first, state) = checked(flat(loader())), saved_midway(loader())
    edit_column(arm / "meta/tasks.parquet", "__index_level_0__", ["new"] * 3)
    shutil.copy(arm / SECOND_VIDEO.replace(TOP, SIDE), arm / SECOND_VIDEO)
    hub.commit("owner/arm", arm, ref="v3.0")
    next_run()
    resumed = loader()
    assert LeRobot("owner/arm")[0]["task"] == "new"
    resumed.load_state_dict(state)
    assert sorted(first + checked(flat(resumed))) == sorted(whole)


def test_a_repository_without_the_tag_says_what_to_do(hub):
    hub.commit("owner/untagged", ARM)
    with pytest.raises(sp.DataError, match=r"no tag 'v3.0'.*revision='main'.*format v2"):
        LeRobot("owner/untagged")
    assert len(LeRobot("owner/untagged", revision="main")) == 18
    with pytest.raises(sp.DataError, match="no revision 'other'"):
        LeRobot("owner/untagged", revision="other")


def test_the_examples_of_the_docs(hub):
    hub.commit("owner/other-arm", ARM, ref="v3.0")
    page = (Path(__file__).parents[2] / "docs/robots.md").read_text()
    names = {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), names)
    assert names["pixels"].shape[1:] == (2, 3, 96, 96)
    assert names["actions"].shape[1:] == (16, 2)
    train, valid = ([int(row["episode_index"]) for row in names[one]] for one in ("train", "valid"))
    assert len(train) + len(valid) == 18
    assert not {*train} & {*valid}
    batches = list(sp.DataLoader(names["mixed"], batch_size=4))
    assert {batch["pixels"].shape[1:] for batch in batches} == {(3, 96, 96)}
    actions = torch.cat([batch["action"][:, 0] for batch in batches])
    assert sorted(actions.tolist()) == sorted([*range(18)] * 2)


def info_with(**entries):
    return lambda arm: edit_info(arm, lambda info: info.update(entries))


def without(path):
    return lambda arm: (arm / path).unlink()


def cut(path):
    return lambda arm: (arm / path).write_bytes((arm / path).read_bytes()[:-60])


def column(path, name, values):
    return lambda arm: edit_column(arm / path, name, values)


def as_depths(info):
    info["features"][TOP]["info"]["video.is_depth_map"] = True


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (info_with(codebase_version="v2.1"), r"v2.1, and only v3 is read. Convert"),
        (info_with(storage_format="lance"), "stored in Lance"),
        (info_with(fps=0), r"info.json is damaged.*fps"),
        (info_with(features={}), "lacks the features"),
        (info_with(video_path="../{video_key}.mp4"), "its video_path gives '../obs"),
        (info_with(video_path="{video_key.__class__}"), r"lacks \{video_key.__class__"),
        (lambda arm: edit_info(arm, as_depths), "video of depths.*cameras="),
        (without("meta/info.json"), "not a LeRobot v3 data set"),
        (without("meta/tasks.parquet"), "lacks meta/tasks.parquet"),
        (without(EPISODES), "meta/episodes"),
        (without(SECOND_VIDEO), f"lacks {SECOND_VIDEO}"),
        (without("data/chunk-000/file-001.parquet"), "meta/episodes 18, and the files .* 7"),
        (cut("meta/info.json"), "info.json is damaged"),
        (cut("data/chunk-000/file-001.parquet"), "file-001.parquet"),
        (cut(SECOND_VIDEO), "top' of episode 2 can't be decoded from .*file-001.mp4"),
        (column(EPISODES, "length", [5, 2, 7, None]), "meta/episodes is damaged"),
        (column(EPISODES, "episode_index", [0, 1, 2, 9]), "lacks episode 3"),
        (column(EPISODES, f"videos/{TOP}/to_timestamp", [0.1, 9, 9, 9]), "outside the episode"),
        (column(EPISODES, f"videos/{TOP}/from_timestamp", [0.015] * 4), "no frame within"),
        (column("meta/tasks.parquet", "task_index", [0, 1, 5]), "lacks the task_index 2"),
        (column("data/chunk-000/file-000.parquet", WRIST, [{"bytes": b"?"}] * 7), "wrist' of ep"),
    ],
)
def test_other_versions_and_damage_are_named(arm, damage, message):
    damage(arm)
    with pytest.raises(sp.DataError, match=message):
        list(LeRobot(arm))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"windows": {"actions": [0]}}, "a name in windows must be one of 'action', "),
        ({"windows": {TOP: [0]}, "cameras": []}, "a name in windows"),
        ({"windows": {"action": [0.1]}}, "an offset of 'action'"),
        ({"windows": [0, 1]}, "windows must be a dict"),
        ({"cameras": ["top"]}, f"a name in cameras must be one of '{TOP}'"),
        ({"cameras": TOP}, "cameras must be a list"),
        ({"revision": "v3.0"}, "is a folder"),
        ({"delta_timestamps": {}}, "delta_timestamps"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LeRobot(ARM, **arguments)
