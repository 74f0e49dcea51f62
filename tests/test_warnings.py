"""docs/warnings.md lists exactly the warnings that the source can give.

A warning's text is the argument of a call to `warn`, or what an `advice` method or a function of
`plan/advice.py` yields. It is written there, or in a constant or a function of the same file.
"""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "pipes" / "shardpipes"
VARIABLE = "…"  # It stands for a part of a text that is filled in when the warning is given.
# How many calls to `warn` in each file only pass on their own argument, or what `advice` yields.
PASSED_ON = {"runtime/pipe_runtime.py": 3, "writing/writer.py": 1}


def messages_in(module, file):
    """The expressions that become warnings."""
    for node in ast.walk(module):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if called.rpartition(".")[2] == "warn" and called != "warnings.warn":
            yield node.args[0]
        elif isinstance(node, ast.ClassDef):
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and method.name == "advice":
                    yield from results_of(method, ast.Yield | ast.YieldFrom | ast.Return)
    if file == "plan/advice.py":
        yield from results_of(module, ast.Yield | ast.YieldFrom)


def results_of(code, kinds):
    """What these kinds of statement give, unless that is nothing, or another `advice`'s result."""
    values = (node.value for node in ast.walk(code) if isinstance(node, kinds) and node.value)
    passed_on = re.compile(r"iter\(\(\)\)|[\w.()]+\.advice\(\w+\)")
    return [value for value in values if not passed_on.fullmatch(ast.unparse(value))]


def text_of(node, module):
    """The text of an expression, with `VARIABLE` for each part that is not written out."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(text_of(part, module) for part in parts)
        case ast.BinOp(left, ast.Add(), right):
            return text_of(left, module) + text_of(right, module)
        case ast.Call(ast.Attribute(template, "format")):
            return re.sub(r"{[^}]*}", VARIABLE, text_of(template, module))
        case ast.Name(name) | ast.Call(ast.Name(name)) if value := value_of(name, module):
            return text_of(value, module)
    return VARIABLE


def value_of(name, module):
    """The value of a module's constant, or what its function returns if it has one `return`."""
    for node in module.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return node.value
        if isinstance(node, ast.FunctionDef) and node.name == name:
            results = results_of(node, ast.Return)
            return results[0] if len(results) == 1 else None
    return None


def texts_in(source, file):
    module = ast.parse(source)
    return [text_of(message, module) for message in messages_in(module, file)]


@pytest.fixture(scope="module")
def in_source():
    """The file and the text of every warning."""
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    sources = {file: path.read_text(encoding="utf-8") for file, path in files.items()}
    return [
        (file, text)
        for file, source in sorted(sources.items())
        if "warn" in source or "advice" in source
        for text in texts_in(source, file)
    ]


@pytest.fixture(scope="module")
def listed():
    """The first words in each row of the page."""
    page = (ROOT / "docs" / "warnings.md").read_text(encoding="utf-8")
    return re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)


def test_the_text_of_every_warning_can_be_found(in_source):
    assert Counter(file for file, text in in_source if text == VARIABLE) == PASSED_ON


def test_every_warning_has_a_row(in_source, listed):
    unlisted = [one for one in in_source if not one[1].startswith(tuple(listed))]
    assert [(file, text) for file, text in unlisted if text != VARIABLE] == []


def test_every_row_names_one_warning(in_source, listed):
    texts = {text for _, text in in_source}
    found = {words: [text for text in texts if text.startswith(words)] for words in listed}
    assert {words: texts for words, texts in found.items() if len(texts) != 1} == {}
    assert len({texts[0] for texts in found.values()}) == len(listed)


def test_texts_are_found_wherever_they_are_written():
    source = """
_ALONE = "rank {} is alone"
def _late(rank):
    return f"rank {rank} is " + "late"
def check(runtime, rank, built_elsewhere):
    warn(_ALONE.format(rank))
    runtime.warn(_late(rank))
    warn(built_elsewhere)
def advice(measured):
    yield "a suggestion that is no warning"
class Slow:
    def advice(self, run):
        yield from super().advice(run)
        yield f"{self.name} is slow"
"""
    assert set(texts_in(source, "a.py")) == {"rank … is alone", "rank … is late", "…", "… is slow"}
