"""Under `--follow`, a module that `load_state_dict` fills from a hosted file follows its name.

The program may pick, rename and cast the file's tensors on the way. So the module's tensors are
matched with those of the files that were read last by their content.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from weighthost._common import render
from weighthost._common._weighthost_imports import when_imported
from weighthost._common.patches import Wrapper, patch, replace
from weighthost._common.torch import torch
from weighthost._eager.binding import Binding, Faults, check_faults
from weighthost._eager.derived import State
from weighthost._eager.link import take_values
from weighthost._eager.slots import Slot, extras_of, slots_of
from weighthost._eager.tensors import is_dense
from weighthost._model.attached_model import AttachedModel
from weighthost._protocol.keys import find_key
from weighthost._protocol.names import bare_keys, is_compilers
from weighthost._rpc.lease import Lease
from weighthost._run import joining
from weighthost._run.joining import Checksum, Origin
from weighthost._run.latecomers import Refusal, sources_at
from weighthost._run.rest import Rest, note_metadata
from weighthost._share.options import Options, busy
from weighthost._source.folders import is_standard
from weighthost.errors import MismatchError

ADAPTER_STAYS = "no update reaches a PEFT adapter; unload it, and restart the process for a new one"
_NOT_GIVEN = "has not given it to load_state_dict"
_NO_DICT = "only weights in dicts can follow, at most three deep; save the state dict by itself"

# How deep a checkpoint may keep its weights in dicts.
_DEPTH = 3

# Each with the keys that lead to it.
Tensors = Iterator[tuple[tuple[str, ...], "torch.Tensor"]]


class _File:
    """A checkpoint that the program has read. `read` gives its content, and is called once.

    `how` has the options of `torch.load` with which to read its other versions.
    """

    def __init__(
        self, path: str, options: Options, read: Callable[[], object], how: Mapping[str, Any]
    ) -> None:
        self.path, self.options = Path(os.path.abspath(path)), options
        self.sources = sources_at(path)
        self.is_adapter = self.path.stem == "adapter_model"
        if is_standard(self.path.name) or self.is_adapter:  # Their folder is hosted as a whole.
            self.sources += sources_at(self.path.parent)
        self._read: Callable[[], object] | None = read
        self._how = how
        self._origins: list[Origin] = []
        # Each tensor's nest, by its id. torch cannot swap a tensor that has a weak reference.
        self.nests: dict[int, tuple[str, ...]] = {}
        self.rest: Rest | None = None

    def origins(self) -> list[Origin]:
        read, self._read = self._read, None
        if read:
            loaded = read()
            found = [(at, each, joining.checksums(each)) for at, each in _tensors_in(loaded)]
            origins = [Origin(at[-1], sums, at[:-1]) for at, _, sums in found]
            own = {id(each): one for _, each, sums in found for one in sums if one[0] == each.dtype}
            if origins:
                self.rest = Rest(self.path, loaded, self._how, origins, own)
            self._origins = origins
        return self._origins


# A program may read a few checkpoints before it loads the first.
_recent: collections.deque[_File] = collections.deque(maxlen=8)
# An earlier file is remembered for as long as the program keeps a tensor that it has read there.
_files: weakref.WeakKeyDictionary[torch.UntypedStorage, _File] = weakref.WeakKeyDictionary()


# By each file that is hosted, or among the recent ones: shows the process as behind until a module
# takes its tensors.
_unused: dict[Path, Refusal] = {}


def _tensors_in(value: object, nest: tuple[str, ...] = ()) -> Tensors:
    for key, each in value.items() if isinstance(value, Mapping) and len(nest) < _DEPTH else ():
        if is_dense(each):
            yield (*nest, str(key)), each
        else:
            yield from _tensors_in(each, (*nest, str(key)))


def load_file(load: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """For `torch.load`, and for safetensors' function of this name."""
    with joining.one_load():
        loaded = load(*args, **kwargs)
    given = args[0] if args else kwargs.get("f", kwargs.get("filename"))
    path = given if isinstance(given, str | os.PathLike) else getattr(given, "name", None)
    running = joining.following()
    if running and isinstance(path, str | os.PathLike):
        how = {key: kwargs[key] for key in kwargs.keys() & {"weights_only", "pickle_module"}}
        file = _File(os.fspath(path), running.options, lambda: loaded, how)
        origins = file.origins()  # Before the program can change them.
        for path, tensor in _tensors_in(loaded):
            _files[tensor.untyped_storage()] = file
            file.nests[id(tensor)] = path[:-1]
        _note_read(file, _NOT_GIVEN if origins else _NO_DICT)
    return loaded


def _note_read(file: _File, why: str) -> None:
    """No update can reach what the program makes of the tensors by hand."""
    _recent.appendleft(file)
    recent = {each.path for each in list(_recent)}
    for path, refusal in _unused.copy().items():
        if not (refusal.name or path in recent):
            refusal.stop()
            _unused.pop(path, None)
    if file.path not in _unused:
        why = ADAPTER_STAYS if file.is_adapter else f"the program has read {file.path}, but {why}"
        _unused[file.path] = Refusal(file.sources, file.options, None, render.plain(why))


@functools.cache
def watch_safetensors() -> None:
    """Its `safe_open` is a class that cannot be changed, and programs name it in annotations."""

    def watch(library: Any) -> None:
        original = library.safe_open

        def read(path: str) -> object:
            # If the file has gone meanwhile, its tensors count as copied by hand.
            gone = contextlib.suppress(OSError, sys.modules["safetensors"].SafetensorError)
            with gone, original(path, "pt") as file:
                return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            return {}

        class safe_open:
            """A program that asks only for names or metadata has read no weights."""

            def __init__(self, filename: Any, *args: Any, **kwargs: Any) -> None:
                self._opened = original(filename, *args, **kwargs)
                running, path = joining.following(), os.path.abspath(filename)
                read_again = functools.partial(read, path)
                self._unread = running and _File(path, running.options, read_again, {})
                self._followed = running and Path(path)

            def __getattr__(self, name: str) -> Any:
                if name.startswith("get_") and self._unread:
                    _note_read(self._unread, _NOT_GIVEN)
                    self._unread = None
                if name == "metadata" and self._followed:
                    note_metadata(self._followed, self._opened.metadata())
                return getattr(self._opened, name)

            def __enter__(self) -> Self:
                self._opened.__enter__()
                return self

            def __exit__(self, *exception: object) -> None:
                self._opened.__exit__(*exception)

        replace(library, "safe_open", safe_open)

    def watch_load_file(library: Any) -> None:
        patch(library, "load_file", load_file)

    # `safetensors.torch` may have taken the class already.
    if "safetensors.torch" in sys.modules:
        when_imported("safetensors.torch", watch)
    when_imported("safetensors", watch)
    when_imported("safetensors.torch", watch_load_file)


def load_state_dict(load: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    running = joining.following()
    joining.leave(module)
    state = args[0] if args else kwargs.get("state_dict")
    files = _candidates(state) if running else []
    if running is None or not any(file.origins() for file in files):
        return load(module, *args, **kwargs)
    before = State(module)
    if any(each.name for each in _unused.copy().values()):
        running.left_alone.add(module)
    try:
        result = load(module, *args, **kwargs)
        with busy():
            is_joining = _follow(module, state, files, set(result.missing_keys), before)
    except BaseException:
        running.left_alone.discard(module)
        raise
    if is_joining:
        running.left_alone.add(module)
    else:
        running.left_alone.discard(module)
    return result


def _candidates(state: object) -> list[_File]:
    """The files that a state dict may come from, the likeliest first."""
    own = (_files.get(tensor.untyped_storage()) for _, tensor in _tensors_in(state))
    return [each for each in dict.fromkeys([*filter(None, own), *_recent]) if not each.is_adapter]


def _follow(
    module: Any, state: object, files: list[_File], missing: set[str], before: State
) -> bool:
    """Returns whether the module is about to get its weights from a name."""
    slots = list(filter(joining.has_weights, slots_of(module, without=missing)))
    sums = {slot.name: joining.checksum(slot.tensor) for slot in slots if is_dense(slot.tensor)}
    options = files[0].options
    for file in files:
        found = _match(sums, file.origins())
        if slots and len(found) == len(slots):
            break
    else:
        file = files[0]
        found = _match(sums, file.origins())
        names = set(bare_keys(origin.name for origin in file.origins()).values())
        if names.isdisjoint(bare_keys(slot.name for slot in slots).values()):
            return False  # The weights are from elsewhere.
    if unused := _unused.get(file.path):
        unused.stop()
    if changed := [slot.name for slot in slots if slot.name not in found]:
        why = f"the program has changed {render.some(changed, 3)} since it read {file.path}"
    elif made := before.derived() + [each.name for each in extras_of(module)]:
        why = f"loading has also set {render.some(made, 3)}, which an update cannot reach"
    else:
        taken = _taken(file, state, sums, found)
        assert file.rest  # Each file that has tensors has one.
        faults = file.rest.note_taken(taken)
        nests = {origin.nest for origin in taken}
        bind = functools.partial(_bind, [o for o in file.origins() if o.nest in nests], faults)
        joiner = joining.Joiner(
            file.sources, options, {"": module}, lambda slot: found.get(slot.name), bind
        )
        return joiner.name is not None
    if name := Refusal(file.sources, options, module, render.plain(why)).name:
        with options.attempt(name, "is not followed"):
            raise MismatchError(why)
    return False


def _match(sums: Mapping[str, Checksum], origins: list[Origin]) -> dict[str, Origin]:
    """By a slot's name, the file's tensor that it has. Among equal tensors, the name decides."""
    by_sum = collections.defaultdict(list)
    for origin in origins:
        for each in origin.checksums:
            by_sum[each].append(origin)
    found = {}
    for name, checksum in sums.items():
        equal = by_sum[checksum]
        same = [each for each in equal if each.name == name]
        alike = [o for o in equal if o.name.endswith(f".{name}") or name.endswith(f".{o.name}")]
        candidates = same or alike or equal
        if len({each.name for each in candidates}) == 1:
            found[name] = candidates[0]
    return found


def _taken(
    file: _File, state: object, sums: Mapping[str, Checksum], found: Mapping[str, Origin]
) -> list[Origin]:
    """The file's tensors that the module has. Of equal sets, all that it may have meant."""
    own = (each for _, each in _tensors_in(state) if _files.get(each.untyped_storage()) is file)
    given = {file.nests.get(id(tensor)) for tensor in own} - {None}
    by_nest = collections.defaultdict(list)
    for origin in file.origins():
        if origin.nest in given or not given:
            by_nest[origin.nest].append(origin)
    large = (each for each in by_nest.values() if len(each) >= len(sums))
    whole = [match for each in large if len(match := _match(sums, each)) == len(sums)]
    return [origin for match in whole or [dict(found)] for origin in match.values()]


def _bind(
    origins: list[Origin],
    faults: Callable[[Lease], Faults],
    attached: AttachedModel,
    modules: Mapping[str, torch.nn.Module],
    slots: Mapping[str, Slot],
) -> None:
    module = modules[""]
    with attached.weights_to_bind() as (weights, hosted):
        theirs = {bare: hosted[key] for key, bare in bare_keys(hosted).items()}
        ours = bare_keys(origin.name for origin in origins)
        keys = {name: find_key(name, ours[name], theirs) for name in ours}
        indices = {name: theirs[key] for name, key in keys.items() if key and name in slots}
        values = {name: weights.view(index) for name, index in indices.items()}
        everything = slots_of(module)
        computed = {name for slot in everything if not slot.persistent for name in slot.places}
        further = [key for key in theirs.keys() - keys.values() - computed if not is_compilers(key)]
        if further:
            raise MismatchError(f"the current version also has {render.some(sorted(further), 3)}")
        check_faults(weights.lease, faults(weights.lease))
        take_values(slots, values)
        binding = Binding(weights, everything, faults=faults)
        views = {indices[name]: value for name, value in values.items()}
        binding.link_loaded(everything, views, missing={slot.name for slot in everything})
        attached.add_module(module, binding)
