"""Rules that keep the source readable, and that the linters do not have."""

import ast
from collections import defaultdict
from pathlib import Path

import tokenmill as tm


def nodes(*kinds):
    root = Path(tm.__file__).parent
    for path in sorted(root.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, kinds):
                yield path.relative_to(root), node


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path, node in nodes(ast.ClassDef):
        places[node.name].append(f"{path}:{node.lineno}")
    assert "Dataset" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_no_loop_hides_an_if_in_its_iterable():
    loops = list(nodes(ast.For, ast.AsyncFor, ast.comprehension))
    assert loops
    assert [f"{path}:{loop.iter.lineno}" for path, loop in loops if isinstance(loop.iter, ast.IfExp)] == []
