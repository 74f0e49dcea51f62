"""The rules that keep the package easy to change."""

import ast
import doctest
import inspect
import re
import typing
from functools import cache
from pathlib import Path
from typing import get_args

import pytest
from torch.utils.data import DataLoader, IterDataPipe

import shardpipes as sp
from shardpipes.core.stage import Stage
from shardpipes.order.algorithms import ALGORITHMS, PARTS_ONLY, AlgorithmName

PACKAGE = Path(sp.__file__).parent
ROOT = Path(__file__).parents[2]
OWN = ("self", "cls")


@cache
def parsed(path):
    return list(ast.walk(ast.parse(path.read_text())))


def nodes(*folders, outside=None):
    for folder in folders:
        for path in (PACKAGE / folder).rglob("*.py"):
            if outside is None or outside not in path.relative_to(PACKAGE).as_posix():
                yield from ((path.name, node) for node in parsed(path))


def subclasses(kind):
    return {kind, *(one for sub in kind.__subclasses__() for one in subclasses(sub))}


def test_the_planner_and_the_audit_ask_for_no_stages_class_or_name():
    classes = "|".join(kind.__name__ for kind in subclasses(Stage))
    asking = re.compile(rf"(isinstance|type)\(.*\b({classes})\b|\.(name|method) (==|!=|in|not in) ")
    tests = (ast.Call, ast.Compare)
    found = [
        (file, ast.unparse(one))
        for file, one in nodes("plan", "auditing")
        if isinstance(one, tests)
    ]
    assert len(found) > 100
    assert [one for one in found if asking.search(one[1])] == []


def test_only_the_table_knows_an_algorithm_by_name():
    assert {*get_args(AlgorithmName), PARTS_ONLY.name} == {"auto", *ALGORITHMS}
    names = ALGORITHMS.keys() - {PARTS_ONLY.name}
    constants = [
        one for one in nodes(".", outside="algorithms.py") if isinstance(one[1], ast.Constant)
    ]
    assert [file for file, node in constants if node.value in names] == []


def test_only_torch_compat_imports_private_names_of_other_libraries():
    imports = [
        (file, ast.unparse(node))
        for file, node in nodes(".", outside="torch_compat/")
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert [one for one in imports if re.search(r"[. ]_[a-zA-Z]", one[1])] == []
    constants = [
        one for one in nodes(".", outside="torch_compat/") if isinstance(one[1], ast.Constant)
    ]
    private = re.compile(r"ray(\.\w+)*\._[a-z][\w.]*")
    assert [file for file, node in constants if private.fullmatch(str(node.value))] == []


def test_every_warning_is_a_shardpipes_warning():
    calls = [
        one for one in nodes(".") if isinstance(one[1], ast.Attribute) and one[1].attr == "warn"
    ]
    assert [file for file, node in calls if ast.unparse(node) == "warnings.warn"] == ["errors.py"]
    with pytest.warns(sp.ShardpipesWarning) as caught:
        sp.DataLoader(range(2), in_order=False)
    assert (caught[0].filename, issubclass(sp.ShardpipesWarning, UserWarning)) == (__file__, True)


def test_every_class_has_a_docstring():
    classes = [(file, node) for file, node in nodes(".") if isinstance(node, ast.ClassDef)]
    # A class that stands for a chain method gets a generated one, which points to that method.
    written = [(file, node) for file, node in classes if not node.keywords]
    assert [f"{file}: {node.name}" for file, node in written if not ast.get_docstring(node)] == []


def test_the_source_paths_in_the_docs_exist():
    pages = "".join(
        page.read_text() for page in [ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md")]
    )
    paths = set(re.findall(r"`((?:\w+/)+\w+\.py)`", pages))
    examples = {path for path in paths if re.search("foo|drop_repeats", path)}
    roots = (PACKAGE, ROOT, ROOT / "docs")
    assert len(paths) > 30
    assert [
        path for path in paths - examples if not any((root / path).exists() for root in roots)
    ] == []


def test_every_public_name_is_documented():
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    names = [*sp.__all__, *sp.datasets.__all__, *sp.formats.__all__, *sp.testing.__all__]
    for kind, base in ((sp.Pipe, IterDataPipe), (sp.DataLoader, DataLoader)):
        own = [name for name in {*dir(kind)} - {*dir(base)} if not name.startswith("_")]
        assert all(inspect.getdoc(getattr(kind, name)) for name in own)
        names += own
    assert [name for name in names if not re.search(rf"\b{name}\b", pages)] == []


def public_callables():
    dialect = sp.datapipes, sp.datapipes.iter, sp.datapipes.map
    for module in (sp, sp.datasets, sp.formats, sp.testing, *dialect):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value) or not value.__module__.startswith("shardpipes."):
                continue
            name = f"{module.__name__}.{name}" if module in dialect else name
            if not (inspect.isclass(value) and vars(value).keys() & {"_method", "_needs"}):
                yield name, value  # the others have a generated line, which points to a method
            if inspect.isclass(value):
                ours = (one for one in value.__mro__ if one.__module__.startswith("shardpipes."))
                for member in {key for one in ours for key in vars(one) if key[0] != "_"}:
                    found = getattr(value, member)
                    if inspect.isroutine(found := getattr(found, "fget", found)):
                        yield f"{name}.{member}", found


def arguments_of(value):
    if inspect.isclass(value):
        if value is not sp.DataLoader and "datapipes" not in value.__module__:
            return []  # users call no other with arguments
        if (value := vars(value).get("__new__", value.__init__)) is object.__init__:
            return []
    parameters = inspect.signature(value).parameters.values()
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(one.kind, "") + one.name for one in parameters if one.name not in OWN]


def section(text, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", text + "\n", re.MULTILINE)
    return found[1] if found else ""


def test_every_public_docstring_has_its_arguments_and_an_example():
    """pytest runs the examples, as it does every doctest in the package."""
    public, faults = dict(public_callables()), []
    assert {"Pipe.map", "DataLoader.epoch", "RecordFormat.decode", "IMDB"} <= public.keys()
    assert {"read_csv", "shardpipes.datapipes.iter.IterDataPipe.unzip"} <= public.keys()
    for name, value in public.items():
        text = inspect.cleandoc(value.__doc__ or "")
        listed = re.findall(r"^    (\S[^:]*): \S", section(text, "Args"), re.MULTILINE)
        if listed != arguments_of(value):
            faults.append(f"{name} lists {listed}, but takes {arguments_of(value)}")
        examples = doctest.DocTestParser().get_examples(section(text, "Examples"))
        if not examples or any(one.options.get(doctest.SKIP) for one in examples):
            faults.append(f"{name} has no example that runs")
    assert faults == []


def test_the_chain_methods_annotations_can_be_evaluated():
    methods = {name: one for name, one in public_callables() if name.startswith("Pipe.")}
    del methods["Pipe.as_node"]  # torchdata.nodes is imported late
    hints = {name: typing.get_type_hints(one) for name, one in methods.items()}
    assert typing.get_origin(hints["Pipe.batch"]["return"]) is sp.Pipe
