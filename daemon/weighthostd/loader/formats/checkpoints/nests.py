"""Finding the weights among all that a trainer has saved, at any depth."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from weighthost._common import render
from weighthost.errors import SourceError
from weighthostd.loader.contents import Contents, View

# Where training checkpoints keep the weights, best first.
KNOWN = ("state_dict", "model", "model_state_dict", "module")
# The key that takes all of a file's tensors.
EVERYTHING = "."

_TRAINING_STATE = re.compile(
    r"(?:\A|[^a-z])(optim|optimi[sz]ers?|schedulers?|rng|random_states?|callbacks|loops)(?![a-z])"
)
_AVERAGED = re.compile(r"ema|avg|average|swa")
_RANDOM_STATE = re.compile(r"(?:\A|[^a-z])(rng|random_states?)(?![a-z])")

Path = tuple[str | int, ...]


class Leaf(NamedTuple):
    """A saved value. A tensor has a `view`, which takes its name and may refuse the tensor.

    `module` is the path of the pickled module that a tensor is in. Its `view` always refuses.
    """

    path: Path
    elements: int = 0
    view: Callable[[str], View] | None = None
    module: Path | None = None


class _Choice(NamedTuple):
    """The weights are the leaves under `path`: with `deep` all of them, or else its own entries."""

    path: Path
    leaves: Sequence[Leaf]
    deep: bool = False


def dotted(path: Iterable[str | int]) -> str:
    return ".".join(map(str, path))


def pick(format: str, leaves: Sequence[Leaf], key: str | None) -> Contents:
    """The tensors under `key` or, without a key, those that are clearly the weights."""
    found, notes = _weights(leaves) if key is None else (_under(leaves, key), [])
    views = {name: leaf.view(name) for name, leaf in found if leaf.view}
    if len(views) < sum(bool(leaf.view) for _, leaf in found):
        raise SourceError("two of its tensors would get one name; take a smaller part with --key")
    if left_out := [name for name, leaf in found if not leaf.view]:
        notes.append(f"left out, since they are not tensors: {render.some(left_out)}")
    nest = dotted(_common_start({leaf.path[:-1] for _, leaf in found if leaf.view}))
    printable = tuple(map(render.plain, notes))
    return Contents(format, tuple(views.values()), notes=printable, key=render.plain(nest) or None)


def _common_start(paths: Iterable[Path]) -> Path:
    equal = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False))
    return tuple(keys[0] for keys in equal)


def _under(leaves: Sequence[Leaf], key: str) -> list[tuple[str, Leaf]]:
    prefix = "" if key == EVERYTHING else f"{key}."
    named = ((dotted(leaf.path), leaf) for leaf in leaves)
    found = [(name.removeprefix(prefix), leaf) for name, leaf in named if name.startswith(prefix)]
    if not any(leaf.view for _, leaf in found):
        raise SourceError(f"it has no tensors under {key!r}; {_keys(leaves)}")
    return found


def _weights(leaves: Sequence[Leaf]) -> tuple[list[tuple[str, Leaf]], list[str]]:
    """The leaves that are clearly the weights, by name, and notes on that choice."""
    others: list[str] = []
    chosen = _descend(_without_optimisers(leaves), (), others)
    found, notes = _named(chosen), []
    if not any(leaf.view for _, leaf in found):
        raise SourceError(f"it holds no state_dict of weights; {_keys(leaves)}")
    if chosen.path:
        notes.append(f"the weights are those under {dotted(chosen.path)!r}")
    if chosen.deep:
        depth = len(chosen.path) + 1
        parts = [dotted(e.path[:depth]) for e in chosen.leaves if e.view and e.path[depth:]]
        notes.append(f"they are in the parts {_quoted(parts)}; --key takes one alone")
    if others:
        notes.append(f"it also has weights under {_quoted(others)}; --key takes those instead")
    if modules := [dotted(leaf.module) for leaf in leaves if leaf.module]:
        notes.append(f"passed over, since they are pickled modules: {_quoted(modules)}")
    return found, notes


def _without_optimisers(leaves: Sequence[Leaf]) -> Sequence[Leaf]:
    """An optimiser's state_dict is known by its form, whatever its key."""
    roots = {p[: p.index("param_groups")] for p, *_ in leaves if "param_groups" in p}
    depths = {len(root) for root in roots}

    def is_optimisers(path: Path) -> bool:
        inner = (("state",), ("param_groups",))
        return any(path[:at] in roots and path[at : at + 1] in inner for at in depths)

    return [leaf for leaf in leaves if not is_optimisers(leaf.path)]


def _descend(leaves: Sequence[Leaf], path: Path, others: list[str]) -> _Choice:
    """Adds to `others` the keys of the weights that it passes over."""
    own, groups = _split(leaves, len(path))
    # A dict of scalars beside the weights holds metrics or counters.
    large = [name for name, group in groups.items() if any(leaf.elements > 1 for leaf in group)]
    # Tensors in a list, as some keep their averages, have no names to be hosted under.
    nests = {name: size for name in large or groups if (size := _size(groups[name]))}
    weights = [leaf for leaf in own if not _RANDOM_STATE.search(str(leaf.path[-1]).lower())]
    if (large or len(weights) < len(own)) and all(leaf.elements <= 1 for leaf in weights):
        weights = []

    is_in_model = any(name in KNOWN for name in path)
    modules = {name: size for name, size in nests.items() if _is_modules(groups[name])}
    if modules and not is_in_model:
        # A state_dict wins over a pickled module, unless it is too small to be the model.
        least = max(modules.values()) / 2
        plain = {n: size for n, size in nests.items() if n in KNOWN or size >= least}
        nests = {n: size for n, size in plain.items() if n not in modules} or nests

    best: str | int | None = next((name for name in KNOWN if name in nests), None)
    if best is None and _size(weights) <= max(nests.values(), default=0):
        if not nests:
            return _Choice(path, ())
        if is_in_model and (weights or len(nests) > 1):
            return _Choice(path, leaves, deep=True)  # One model that was saved in parts.
        if module := [leaf for name in nests if name in modules for leaf in groups[name]]:
            return _Choice(path, module, deep=True)  # Its tensors say why they are refused.
        best = _obvious(nests, groups)
        if best is None:
            keys = [_key_of(groups[name], (*path, name)) for name in nests]
            raise SourceError(
                f"it holds several state_dicts, under {_quoted(keys)}; take one with --key"
            )
    rest = (name for name in large if name != best and name not in modules)
    others += (_key_of(groups[name], (*path, name)) for name in rest)
    if best is None:
        return _Choice(path, leaves)
    inner = [leaf for leaf in leaves if leaf.path[len(path)] == best and leaf.path[len(path) + 1 :]]
    return _descend(inner, (*path, best), others)


def _split(leaves: Sequence[Leaf], depth: int) -> tuple[list[Leaf], dict[str | int, list[Leaf]]]:
    """The tensors at this depth, and by key the deeper ones that are not a trainer's state."""
    own: list[Leaf] = []
    groups: dict[str | int, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        if leaf.view and leaf.path[depth + 1 :]:
            groups[leaf.path[depth]].append(leaf)
        elif leaf.view:
            own.append(leaf)
    return own, {n: of for n, of in groups.items() if not _TRAINING_STATE.search(str(n).lower())}


def _is_modules(tensors: Sequence[Leaf]) -> bool:
    """Whether they are all in pickled modules, but for counters."""
    outside = [leaf for leaf in tensors if leaf.module is None]
    return len(outside) < len(tensors) and all(leaf.elements <= 1 for leaf in outside)


def _size(tensors: Iterable[Leaf]) -> int:
    """Of those that have a name. An empty tensor counts too."""
    return sum(leaf.elements + 1 for leaf in tensors if isinstance(leaf.path[-1], str))


def _obvious(
    nests: Mapping[str | int, int], groups: Mapping[str | int, Sequence[Leaf]]
) -> str | int | None:
    """The only nest, or the only state_dict at a file's top, unless that is small or averaged."""
    if len(nests) == 1:
        return next(iter(nests))
    flat = [name for name in nests if any(len(leaf.path) == 2 for leaf in groups[name])]
    if len(flat) != 1 or _AVERAGED.search(str(flat[0]).lower()):
        return None
    return flat[0] if 2 * nests[flat[0]] >= max(nests.values()) else None


def _key_of(leaves: Sequence[Leaf], path: Path) -> str:
    """The deepest key that has all the weights under `path`."""
    tensors = [leaf for leaf in leaves if leaf.view and leaf.elements > 1]
    while tensors and all(len(leaf.path) > len(path) + 1 for leaf in tensors):
        if len(names := {leaf.path[len(path)] for leaf in tensors}) > 1:
            break
        path = (*path, names.pop())
    return dotted(path)


def _named(chosen: _Choice) -> list[tuple[str, Leaf]]:
    depth, found = len(chosen.path), {}
    for leaf in chosen.leaves:
        rest = leaf.path[depth:]
        if chosen.deep or (len(rest) == 1 and isinstance(rest[0], str)):
            found[rest] = leaf
            continue
        if leaf.view and isinstance(rest[-1], int) and len(rest) == 2:
            leaf.view(dotted(rest))  # torch keeps quantised weights in tuples, and those must fail.
        found[rest[:1]] = Leaf(rest[:1])
    return [(dotted(rest), leaf) for rest, leaf in found.items()]


def _keys(leaves: Sequence[Leaf]) -> str:
    """The remedy that lists where the tensors are."""
    paths = [leaf.path for leaf in leaves if leaf.view and leaf.module is None]
    if not paths and (refused := next((leaf.view for leaf in leaves if leaf.view), None)):
        refused("")  # No key can help, and a pickled module's tensor says why.
    keys = [dotted(path[:depth]) for depth in (1, 2) for path in paths if len(path) > depth]
    keys = keys or [name.partition(".")[0] for name in map(dotted, paths) if "." in name]
    return f"--key takes {_quoted([EVERYTHING, *keys])}"


def _quoted(keys: Sequence[str]) -> str:
    return render.some([f"{key!r:.200}" for key in dict.fromkeys(keys)])
