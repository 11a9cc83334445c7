"""Work on trees: dicts and tuples, nested to any depth, with data at the leaves."""

from collections.abc import Callable, Iterable
from typing import Any

Tree = Any
Key = str | int | None


def children(tree: Tree) -> dict[Any, Tree]:
    """Return the branches by name or position. A leaf gives ``{None: leaf}``."""
    if isinstance(tree, dict):
        return tree
    return dict(enumerate(tree)) if isinstance(tree, tuple) else {None: tree}


def from_children(branches: dict[Any, Tree], template: Tree) -> Tree:
    """Undo `children`: put the branches in the kind of container that `template` is."""
    if isinstance(template, dict):
        return branches
    return tuple(branches.values()) if isinstance(template, tuple) else branches[None]


def child_name(name: str, key: Key) -> str:
    """Name a branch as the user would index it, such as ``X['ids']``."""
    return name if key is None else f"{name}[{key!r}]"


def leaves(tree: Tree) -> list[Any]:
    """Return the leaves in order, skipping `None`."""
    result: list[Any] = []
    _collect((tree,), result)
    return result


def _collect(branches: Iterable[Tree], result: list[Any]) -> None:
    for branch in branches:
        kind = type(branch)
        if issubclass(kind, tuple):
            _collect(branch, result)
        elif issubclass(kind, dict):
            _collect(branch.values(), result)
        elif branch is not None:
            result.append(branch)


def map_leaves(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `fn` to each leaf, with the matching leaves of `others`."""
    if not others:
        return _map_one(fn, tree)
    if isinstance(tree, dict):
        return {key: map_leaves(fn, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(map_leaves(fn, *branches) for branches in zip(tree, *others, strict=True))
    return None if tree is None else fn(tree, *others)


def _map_one(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    """Do the same for a single tree. This is several times as quick, and runs in every step."""
    if isinstance(tree, tuple):
        return tuple([_map_one(fn, branch) for branch in tree])
    if isinstance(tree, dict):
        return {key: _map_one(fn, branch) for key, branch in tree.items()}
    return None if tree is None else fn(tree)


def describe(tree: Tree) -> str:
    """Say what structure a tree has, for an error message."""
    if isinstance(tree, dict):
        return f"named parts {list(tree)}"
    return f"a tuple of {len(tree)} parts" if isinstance(tree, tuple) else "a single array"


def matched(tree: Tree, expected: Tree, name: str) -> Tree:
    """Return `tree` with its keys ordered as in `expected`, whose structure it must have."""
    if children(tree).keys() != children(expected).keys():
        raise ValueError(f"{name} is {describe(tree)}, but the model takes {describe(expected)}.")
    if not isinstance(expected, dict | tuple):
        return tree
    branches = children(tree)
    ordered = {
        k: matched(branches[k], v, child_name(name, k)) for k, v in children(expected).items()
    }
    return from_children(ordered, expected)
