"""Every call and command line that the release accepted is still accepted. Additions are free."""

from copy import deepcopy

import pytest
from release_api import describe, describe_command, public_objects
from release_files import RELEASES, write_small_files
from release_replay import load_records

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("ignore")

APIS = {release: load_records("api.json", release) for release in RELEASES}
RECORDED = APIS[1]
# These names and parameters were removed on purpose. The states that were saved with them must
# still load, which release_2_retired.py and the first release's table check.
REMOVED_NAMES = {
    "sp": ("FileLister", "IterableWrapper"),
    "pipe": (
        *("open_files", "readlines", "parse_csv", "parse_json_files"),
        *("load_from_tar", "load_from_zip", "webdataset"),
    ),
}
REMOVED_PARAMETERS = {"pack": "KEYWORD_ONLY boundaries=False"}
# These defaults were changed on purpose; CHANGELOG.md has the steps to upgrade.
CHANGED_DEFAULTS = {
    "KEYWORD_ONLY remainder='keep'": "KEYWORD_ONLY remainder='auto'",
    "KEYWORD_ONLY exif=False": "KEYWORD_ONLY exif=None",
    "KEYWORD_ONLY share=False": "KEYWORD_ONLY share=True",
    "KEYWORD_ONLY shuffle=False": "KEYWORD_ONLY shuffle=None",
}
READER_OPTIONS = {"counts": None, "on_error": "skip", "storage_options": {}, "cache_limit": 1 << 30}
FACTORY_OPTIONS = {
    "shuffle": True,
    "seed": 1,
    "rank": 0,
    "world_size": 2,
    "group": None,
    "remainder": "pad",
    "by": "sample",
    "distribution": "shard",
}


def parse(parameters):
    """The (kind, name, default) of each. No default is an empty string."""
    pairs = (parameter.split(" ", 1) for parameter in parameters)
    return [(kind, *rest.partition("=")[::2]) for kind, rest in pairs]


def parameter_breaks(then, now):
    today = {name: (place, kind, default) for place, (kind, name, default) in enumerate(now)}
    for place, (kind, name, default) in enumerate(then):
        if kind.startswith("VAR_"):
            if kind not in [one[0] for one in now]:
                yield f"*{name} is gone"
        elif name not in today:
            yield f"{name} is gone"
        else:
            new_place, new_kind, new_default = today[name]
            if new_kind != kind or (kind != "KEYWORD_ONLY" and new_place != place):
                yield f"{name} has moved"
            if default and new_default != default:
                yield f"{name} defaults to {new_default or 'nothing'}, not {default}"
    known = {name for _, name, _ in then}
    takes_any_number = any(kind == "VAR_POSITIONAL" for kind, _, _ in then)
    for kind, name, default in now:
        if name not in known and not kind.startswith("VAR_"):
            if not default:
                yield f"{name} is new and required"
            if takes_any_number and kind != "KEYWORD_ONLY":
                yield f"{name} is new and takes a positional argument's place"


def breaks(then, now):
    parameters = parse(now.get("parameters", []))
    if "parameters" in then and "parameters" not in now:
        yield "it can't be called"
    elif "parameters" in then:
        yield from parameter_breaks(parse(then["parameters"]), parameters)
    elif "parameters" in now and "bases" not in now:
        yield "it has become a method"
    keys = {*now.get("options", []), *(name for _, name, _ in parameters)}
    yield from (f"the option {key} is gone" for key in then.get("options", []) if key not in keys)
    bases = now.get("bases", [])
    yield from (f"it is no {base}" for base in then.get("bases", []) if base not in bases)


def each(section):
    return [(release, name) for release, api in APIS.items() for name in api[section]]


def promised_members(release, owner):
    members = deepcopy(APIS[release]["objects"][owner])
    for name in REMOVED_NAMES.get(owner, ()):
        del members[name]
    for name, parameter in REMOVED_PARAMETERS.items():
        if name in members:
            members[name]["parameters"].remove(parameter)
    for name, member in members.items():
        if owner == "fullsync(loader)" and name.endswith("state_dict"):
            # The wrapper passed any arguments on to the loader, which is now returned itself.
            member.update(APIS[release]["objects"]["loader"][name])
        if "parameters" in member:
            member["parameters"] = [CHANGED_DEFAULTS.get(old, old) for old in member["parameters"]]
    return members


@pytest.mark.parametrize(("release", "owner"), each("objects"))
def test_names_and_signatures(release, owner):
    value, members = public_objects(release)[owner], promised_members(release, owner)
    exported = getattr(value, "__all__", members)
    assert [name for name in members if not (hasattr(value, name) and name in exported)] == []
    assert [
        f"{name}: {problem}"
        for name, then in members.items()
        for problem in breaks(then, describe(getattr(value, name), owner))
    ] == []


def test_what_was_removed_on_purpose_is_gone():
    objects = public_objects(1)
    for owner, names in REMOVED_NAMES.items():
        for name in names:
            with pytest.raises(AttributeError, match=r"shardpipes\.datapipes\.iter"):
                getattr(objects[owner], name)
    for name, parameter in REMOVED_PARAMETERS.items():
        assert parameter not in describe(getattr(objects["pipe"], name), "pipe")["parameters"]


@pytest.mark.parametrize(
    ("reader", "files"),
    [("read_lines", "txt"), ("read_jsonl", "jsonl"), ("read_csv", "csv"), ("read_tar", "tar")],
)
def test_a_reader_takes_its_options(reader, files, tmp_path):
    write_small_files(tmp_path)
    assert sorted(READER_OPTIONS) == RECORDED["objects"]["sp"][reader]["options"]
    assert list(getattr(sp, reader)(tmp_path / files, **READER_OPTIONS))


def test_a_factory_takes_its_options():
    assert sorted(FACTORY_OPTIONS) == RECORDED["objects"]["sp.datasets"]["Digits"]["options"]
    assert len(sp.datasets.Digits("test", **FACTORY_OPTIONS)) == 180


@pytest.mark.parametrize(("release", "command"), each("commands"))
def test_command_line(release, command):
    then, now = APIS[release]["commands"][command], describe_command(command)
    assert then["flags"].keys() <= now["flags"].keys()
    for flag, old in then["flags"].items():
        new = now["flags"][flag]
        assert new["takes_a_value"] == old["takes_a_value"], flag
        assert not new["choices"] or set(old["choices"]) <= set(new["choices"]), flag
    assert now["required"] <= then["required"]
    assert now["operands"] >= then["operands"]
