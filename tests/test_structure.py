"""The packages keep to each other's public names. `make lint` checks the direction of imports."""

import ast
from collections import defaultdict

import torch

from skestim import heads
from tests.support import ROOT

SOURCE = ROOT / "skestim"
NODES = {
    path.relative_to(SOURCE): list(ast.walk(ast.parse(path.read_text())))
    for path in SOURCE.rglob("*.py")
}


def is_of_self(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def defined_name(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        if isinstance(node, ast.Name):
            return node.id
        if isinstance(node, ast.Attribute) and is_of_self(node):
            return node.attr
    return None


def used_names(node):
    if isinstance(node, ast.ImportFrom) and node.module.startswith("skestim"):
        return [alias.name for alias in node.names]
    return [node.attr] if isinstance(node, ast.Attribute) and not is_of_self(node) else []


def test_no_package_uses_a_private_name_of_another():
    owners = defaultdict(set)
    for path, nodes in NODES.items():
        for node in nodes:
            owners[defined_name(node)].add(path.parts[0])
    of_torch = (torch, torch.Tensor, torch.nn.Module(), torch.ops.aten.add.Tensor)
    torchs = {name for owner in of_torch for name in dir(owner)}
    trespasses = [
        f"{path}:{node.lineno} {name}"
        for path, nodes in NODES.items()
        for node in nodes
        for name in used_names(node)
        if name.startswith("_") and not name.endswith("__") and name not in torchs
        if owners[name] and path.parts[0] not in owners[name]
    ]
    assert trespasses == []


def test_only_heads_tell_kinds_of_head_apart():
    kinds = {*heads.__all__, "Numeric", "LogLink", "Unlabelled"} - {"Head", "SingleHead"}
    tests = [
        f"{path}:{node.lineno}"
        for path, nodes in NODES.items()
        for node in nodes
        if path.parts[0] != "heads" and isinstance(node, ast.Call)
        if ast.unparse(node.func) in ("isinstance", "issubclass")
        for part in ast.walk(node.args[1])
        if getattr(part, "id", getattr(part, "attr", None)) in kinds
    ]
    assert tests == []
