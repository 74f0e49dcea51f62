"""The public names, signatures and command line, as plain data."""

import inspect
import io
import re
import typing
from contextlib import redirect_stdout, suppress

import shardpipes as sp
import shardpipes.datapipes.iter as iter_pipes
import shardpipes.datapipes.map as map_pipes
from shardpipes.cli import main

_PROTOCOLS = ("__iter__", "__len__")
# Users call the constructors of all the classes in these modules.
_MODULES_OF_CLASSES = ("sp.datapipes.iter", "sp.datapipes.map")
# These names have no underscore, but they are undocumented, and only the library uses them.
_INTERNAL = {"loader.sampler": ("feed", "name", "pass_begins", "steps")}


def public_objects(release):
    """What a user can reach, by name. Instances stand for classes that only the library makes."""
    pipe = sp.source(range(4)).sharding_filter()
    loader = sp.DataLoader(pipe)
    objects = {
        "sp": sp,
        "sp.datasets": sp.datasets,
        "sp.testing": sp.testing,
        "ResumableStage": sp.ResumableStage,
        "pipe": pipe,
        "pipe.as_dataset()": pipe.as_dataset(),
        "pipe.as_node()": pipe.as_node(),
        "loader": loader,
        "loader.sampler": loader.sampler,
        "fullsync(loader)": sp.fullsync(loader),
        "audit(pipe)": sp.audit(pipe, world_size=1, num_workers=0),
    }
    if release >= 2:
        objects |= {
            "sp.formats": sp.formats,
            "RecordFormat": sp.formats.RecordFormat,
            "sp.datapipes": sp.datapipes,
            "sp.datapipes.iter": iter_pipes,
            "sp.datapipes.map": map_pipes,
            "IterDataPipe": iter_pipes.IterableWrapper(range(4)),
            "MapDataPipe": map_pipes.MapDataPipe,
        }
    return objects


def describe_api(release):
    return {
        owner: {
            name: describe(getattr(value, name), owner)
            for name in _own_names(value)
            if name not in _INTERNAL.get(owner, ())
        }
        for owner, value in public_objects(release).items()
    }


def describe(value, owner):
    described = {}
    if inspect.isclass(value):
        bases = (one for one in value.__mro__[1:] if not _is_ours(one))
        # Of torch's classes, only the documented ones count.
        described["bases"] = [
            one.__name__
            for one in bases
            if issubclass(one, BaseException) or one.__name__ in ("DataLoader", "IterableDataset")
        ]
        if value is not sp.DataLoader and owner not in _MODULES_OF_CLASSES:
            return described
    if inspect.isroutine(value) or inspect.isclass(value):
        parameters = inspect.signature(value).parameters.values()
        described["parameters"] = [_parameter(one) for one in parameters]
        if options := [key for one in parameters for key in _option_keys(one)]:
            described["options"] = options
    return described


def describe_commands():
    names = re.findall(r"^ {4}(\w+)", _help(), re.MULTILINE)
    return {name: describe_command(name) for name in names}


def describe_command(name):
    text = _help(name)
    usage = " ".join(text.split("\n\n")[0].split()[3:])
    flags = {}
    for invocation in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
        words = invocation.replace(", ", " ").split()
        choices = re.search(r"\{(.*?)\}", invocation)
        for flag in (word for word in words if word.startswith("-")):
            flags[flag] = {
                "takes_a_value": not words[-1].startswith("-"),
                "choices": choices[1].split(",") if choices else [],
            }
    operands = re.sub(r"\[-[^]]*\]", "", usage)
    return {
        "flags": flags,
        "required": len(re.sub(r"\[[^]]*\]", "", usage).split()),
        "operands": len(operands.split()),
    }


def _help(*command):
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*command, "--help"])
    return re.sub(r"\x1b\[[\d;]*m", "", printed.getvalue())


def _is_ours(cls):
    return cls.__module__.startswith("shardpipes")


def _own_names(value):
    if inspect.ismodule(value):
        return sorted(value.__all__)
    classes = (value if inspect.isclass(value) else type(value)).__mro__
    names = {name for cls in filter(_is_ours, classes) for name in vars(cls)}
    if all(_is_ours(cls) or cls is object for cls in classes):
        names |= set(vars(value))
    if isinstance(value, sp.DataLoader):
        names |= {"dataset", "device", "sampler", "batch_size", "num_workers"}
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def _parameter(parameter):
    """As "KEYWORD_ONLY seed=None"."""
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    # A default function's name is private, and its address differs in each process.
    default = re.sub(r"<function .*>", "<function>", default)
    return f"{parameter.kind.name} {parameter.name}{default}"


def _option_keys(parameter):
    """The keys of `**options: Unpack[SomeTypedDict]`."""
    if typing.get_origin(parameter.annotation) is not typing.Unpack:
        return []
    return sorted(typing.get_args(parameter.annotation)[0].__annotations__)
