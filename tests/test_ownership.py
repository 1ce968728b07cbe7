"""Each piece of state has one owner: no module assigns a field of an object that another module defines."""

import ast
from pathlib import Path

import moniqua

PACKAGE = Path(moniqua.__file__).parent
# These variables hold a protobuf message that is being filled in, or an object of another library.
NOT_OURS = {"attribute", "compiled", "inner", "model", "self._origin", "tally", "tensor", "terms", "total"}
NOT_OURS |= {"value"}
SOURCES = [path for path in PACKAGE.rglob("*.py") if "v1" not in path.parts]


def fields(tree):
    """The names that this module's classes declare, or assign on `self`."""
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        yield from (line.target.id for line in owner.body if isinstance(line, ast.AnnAssign))
        yield from (node.attr for node in stores(owner) if ast.unparse(node.value) == "self")


def stores(tree):
    return [
        node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]


def trespasses(sources):
    trees = {name: ast.parse(text) for name, text in sources.items()}
    owned = {name: set(fields(tree)) for name, tree in trees.items()}
    anyones = set().union(*owned.values())
    return [
        f"{name}:{node.lineno} {ast.unparse(node)}"
        for name, tree in trees.items()
        for node in stores(tree)
        if ast.unparse(node.value) not in {"self", *NOT_OURS} and node.attr in anyones - owned[name]
    ]


def test_no_module_assigns_another_modules_fields():
    assert trespasses({path.relative_to(PACKAGE): path.read_text() for path in SOURCES}) == []


def test_the_check_finds_a_trespass():
    owner = "class Link:\n    def __init__(self):\n        self.closed = None\n"
    assert trespasses({"a": owner, "b": "def close(link):\n    link.closed = 1\n"}) == ["b:2 link.closed"]
