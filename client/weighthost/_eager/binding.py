"""The links from a module's tensors to the hosted ones, which an update follows."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._eager import figures, writes
from weighthost._eager.extras import ExtraStates
from weighthost._eager.renaming import Renamed
from weighthost._eager.slots import Slot
from weighthost._eager.unhosted import Unhosted
from weighthost._protocol.keys import spellings
from weighthost._protocol.manifest import Tensor
from weighthost._protocol.names import bare_keys, is_compilers
from weighthost._rpc.lease import Lease
from weighthost._weights.views import PrivateTensors, Weights
from weighthost.errors import MismatchError

_FURTHER = "it has the further tensors"

_FUSED = ".to_qkv", ".to_kv", ".to_added_qkv"


@dataclass
class _Link:
    """One tensor of the module. A later version may host the tensor under any of `names`.

    `index` is the tensor's place in the manifest, or None while the version lacks the tensor or
    a library has converted it. `is_initialised` says that no version has had the tensor yet.
    """

    owner: weakref.ref[torch.nn.Module]
    attribute: str
    address: int
    index: int | None
    form: object
    names: tuple[str, ...]
    own: bool
    persistent: bool
    is_view: bool
    is_initialised: bool = False

    def tensor(self) -> torch.Tensor | None:
        return getattr(self.owner(), self.attribute, None)

    def is_replaced(self) -> bool:
        """Whether the module has replaced the tensor. A non-persistent one may be replaced."""
        tensor = self.tensor()
        return self.persistent and tensor is not None and tensor.data_ptr() != self.address

    def is_written(self) -> bool:
        """Whether it is a buffer with other values but its old form, as after `b = b + 1`."""
        if not self.own or self.is_view or not self.is_replaced():
            return False
        tensor = self.tensor()
        assert tensor is not None
        return not isinstance(tensor, torch.nn.Parameter) and _form(tensor) == self.form

    def put(self, value: torch.Tensor) -> None:
        if self.is_written():  # What stands there may be a call's result, which must not change.
            setattr(self.owner(), self.attribute, value)
        elif (tensor := self.tensor()) is not None:
            tensor.data = value
        self.address = value.data_ptr()


class Binding:
    """With `strict`, a later version may not bring tensors that the module has no place for."""

    def __init__(self, weights: Weights, slots: Sequence[Slot], *, strict: bool) -> None:
        self.copies = weights.copies()
        # Once the module is compiled, the hooks no longer see its calls.
        self.compiled = False
        self._modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._layers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        # Asks the module's library what it makes of a version whose names are not the module's.
        self.convert: Callable[[Weights, Mapping[str, int]], Renamed | None] | None = None
        self.unhosted, self.states = Unhosted(), ExtraStates()
        self._weights, self._strict = weights, strict
        # By tensor: the size and the reason, for those that no link makes shared.
        self._unlinked = {slot.name: (_size(slot.tensor), figures.NOT_HOSTED) for slot in slots}
        self._links: list[_Link] = []
        self._bare = bare_keys(place for slot in slots for place in slot.places)
        self._harmless = {tensor.name for tensor in weights.manifest.tensors}
        self._harmless.update(self._bare[p] for s in slots if not s.persistent for p in s.places)

    @property
    def has_views(self) -> bool:
        return any(link.is_view for link in self._links)

    def cover(self, module: torch.nn.Module) -> None:
        self._modules.add(module)
        self._layers.update(module.modules())

    def _added(self) -> list[tuple[str, torch.nn.Module]]:
        present = (named for root in self._modules for named in root.named_modules())
        return [(name, each) for name, each in present if each not in self._layers]

    def take_added(self) -> list[str]:
        """The layers with weights that have been added since the last time, but for adapters."""
        added = self._added()
        self._layers.update(each for _, each in added)
        return [name for name, each in added if each._parameters and "lora_" not in name]

    def link(
        self,
        slot: Slot,
        weights: Weights,
        index: int | None,
        *,
        own: bool,
        is_view: bool = False,
        is_initialised: bool = False,
    ) -> None:
        """`is_view` says that the slot has a part of the hosted tensor, or another shape of it.

        With no `index`, the library has converted the slot's tensor, or has initialised it.
        """
        hosted = [] if index is None else [weights.manifest.tensors[index].name]
        own_names = (name for place in slot.places for name in spellings(self._bare[place]))
        names = (*dict.fromkeys((*hosted, *own_names)),)
        (owner, attribute), tensor = slot.places[slot.name], slot.current()
        self._links.append(
            _Link(
                owner=weakref.ref(owner),
                attribute=attribute,
                address=tensor.data_ptr(),
                index=index,
                form=_form(tensor),
                names=names,
                own=own,
                persistent=slot.persistent,
                is_view=is_view,
                is_initialised=is_initialised,
            )
        )
        self._harmless.update(() if is_initialised else names)
        self._unlinked.pop(slot.name, None)

    def report(self) -> None:
        """Watch the shared tensors for writes, and tell the daemon how much is really shared."""
        weights, tally = self._weights, figures.Figures(self._weights)
        for name, (size, reason) in self._unlinked.items():
            tally.keep_private(name, size, reason)
        counted = set()
        for link in self._links:
            name = link.names[0]
            if (tensor := link.tensor()) is None:
                continue
            if link.index is None:
                reason = figures.CONVERTED if link.persistent else figures.NOT_HOSTED
                # What lies in a shared build counts there.
                tally.keep_private(name, 0 if figures.mark_of(tensor) else tensor.nbytes, reason)
            elif link.own and weights.is_private(link.index):
                tally.keep_private(name, tensor.nbytes, figures.ASKED_FOR)
            elif link.own and tensor.is_cuda:
                tally.keep_private(name, tensor.nbytes, figures.MAY_BE_WRITTEN)
            elif tensor.data_ptr() != link.address:
                tally.keep_private(name, tensor.nbytes, figures.WRITTEN)
            else:
                storage = tensor.untyped_storage()
                if (address := storage.data_ptr()) not in counted:
                    counted.add(address)
                    tally.shared[name] = storage.nbytes()
                if not link.own:
                    figures.Mark(name, address, tally, read_only=True).put_on(storage)
                    if tensor.is_cuda:
                        writes.explain_faults()
        if self._links:
            writes.watch()
            tally.report()

    def check_can_update(self, new: Lease) -> None:
        """Refuse a version if the updated module would differ from a freshly bound one."""
        for fault, names in self._faults(new).items():
            if names:
                raise _misfit(new, f"{fault} {render.some(names, 4)}")

    def _faults(self, new: Lease) -> dict[str, list[str]]:
        theirs = {tensor.name for tensor in new.manifest.tensors}
        return {
            "the module no longer has the bound tensors, after a write or as after .to(), for": [
                link.names[0]
                for link in self._links
                if link.is_replaced() and not link.is_written()
            ],
            "an update cannot reach the quantised or fused": self._derived(),
            _FURTHER: [] if self.convert else self._further(theirs),
            "it lacks": self.states.lacking(theirs),
            "it has another shape or dtype for": self.unhosted.misfits(new.manifest),
        }

    def _derived(self) -> list[str]:
        """Added layers that torch has quantised, or that diffusers has fused."""
        return [
            name
            for name, each in self._added()
            if type(each).__module__.startswith("torch.ao.") or name.endswith(_FUSED)
        ]

    def _further(self, hosted: set[str]) -> list[str]:
        places = set(self._bare.values())
        return sorted(
            name
            for name in hosted - self._harmless
            if (self._strict or name in places) and not is_compilers(name)
            if not name.endswith("num_batches_tracked")
        )

    def _needs_converting(self, hosted: Iterable[str]) -> bool:
        if self.convert is None:
            return False
        made = (link for link in self._links if link.index is None and link.persistent)
        return any(not link.is_initialised for link in made) or bool(self._further(set(hosted)))

    def ties_hold(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the module can stay as it is on `tensors`: tied alike, with none to convert."""
        forms = {t.name: (t.segment, t.offset, t.storage_offset, t.strides) for t in tensors}
        tied = (link.names for link in self._links if len(link.names) > 1)
        return not self._needs_converting(forms) and all(
            len({forms[name] for name in names if name in forms}) < 2 for names in tied
        )

    def prepare(self, weights: Weights, hosted: Mapping[str, int]) -> Callable[[], None]:
        """Check that the module fits these weights. The result updates it, and cannot fail."""
        copies, misfits = weights.copies(), ["its tensors"]
        if not self._needs_converting(hosted):
            values, misfits = self._values(weights, copies, hosted, {})
        if misfits and self.convert and (found := self.convert(weights, hosted)):
            if self._strict and (further := sorted({*found.unexpected} - self._harmless)):
                raise _misfit(weights.lease, f"{_FURTHER} {render.some(further, 4)}")
            # The library knows nothing of the buffers that a published module brings.
            brought = {n for link in self._links if not link.persistent for n in link.names}
            indices = {name: hosted[name] for name in brought & hosted.keys()} | found.indices
            values, misfits = self._values(weights, copies, indices, found.converted)
        if misfits:
            why = f"{render.some(misfits)} are missing, untied, or no longer fit"
            raise _misfit(weights.lease, why)
        names = [tensor.name for tensor in weights.manifest.tensors]

        def move() -> None:
            for link, index, value in values:
                link.put(value)
                link.index, link.is_initialised = index, False
                if index is not None:
                    self.unhosted.discard(link.names)
                    link.names = (*dict.fromkeys((*link.names, names[index])),)
                elif not link.persistent and (owner := link.owner()) is not None:
                    self.unhosted.add(owner, link.attribute, link.names)
            self.copies, self._weights = copies, weights
            self._harmless.update(names if self.convert else ())

        return move

    def _values(
        self,
        weights: Weights,
        copies: PrivateTensors,
        hosted: Mapping[str, int],
        converted: Mapping[str, torch.Tensor],
    ) -> tuple[list[tuple[_Link, int | None, torch.Tensor]], list[str]]:
        """Each link's index and value in the new version, and the names of those that have none."""
        values: list[tuple[_Link, int | None, torch.Tensor]] = []
        misfits = []
        for link in self._links:
            if (tensor := link.tensor()) is None:
                continue
            found = [hosted[name] for name in link.names if name in hosted]
            made = [converted[name] for name in link.names if name in converted]
            if made and _fits(tensor, made):
                values.append((link, None, made[0].detach().to(tensor.device, copy=link.own)))
            elif not (found or made) and link.is_initialised:
                continue
            elif not found and not link.persistent:
                values.append((link, None, tensor.detach().clone()))
            elif not found or link.is_view or not _fits(tensor, [*map(weights.view, found)]):
                misfits.append(link.names[0])
            elif weights.is_split and weights.device_of(found[0]) != tensor.device:
                misfits.append(f"{link.names[0]} (now on {weights.device_of(found[0])})")
            else:
                values.append((link, found[0], (copies if link.own else weights).view(found[0])))
        return values, misfits

    def catch_up(self, weights: Weights) -> None:
        """After an update: give the new values to the tensors that are not in shared memory."""
        for link in self._links:
            if link.index is not None and link.is_written():
                link.put(self.copies.view(link.index))
        self.unhosted.update(weights)
        self.states.update(weights)
        self.report()


def _size(tensor: torch.Tensor) -> int:
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return 0 if is_lazy else tensor.numel() * tensor.itemsize


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _fits(tensor: torch.Tensor, views: Sequence[torch.Tensor]) -> bool:
    first = views[0]
    return (first.shape, first.dtype) == (tensor.shape, tensor.dtype) and all(
        other.is_set_to(first) or torch.equal(other, first) for other in views[1:]
    )


def _misfit(new: Lease, why: str) -> MismatchError:
    version = f"{new.model.name}@{new.model.version}"
    return MismatchError(
        render.plain(f"a bound module cannot move to {version}: {why}; attach it, and bind afresh")
    )
