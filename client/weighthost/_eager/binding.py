"""The record of a module on shared weights: what it shares, and how it follows an update."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from weighthost._common import render
from weighthost._common.torch import torch
from weighthost._common.transformers import form_of
from weighthost._eager import figures, recurrent
from weighthost._eager.link import Convert, Link, Offer, difference
from weighthost._eager.slots import Slot
from weighthost._protocol.keys import spellings
from weighthost._protocol.manifest import Manifest, Tensor
from weighthost._protocol.names import bare_keys, is_compilers
from weighthost._rpc.lease import Lease
from weighthost._weights import writes
from weighthost._weights.views import PrivateTensors, StorageKey, Weights
from weighthost.errors import MismatchError

_FURTHER = "it has the further tensors"

# The reasons to refuse a version, each with the names that it is true of.
Faults = dict[str, list[str]]


class Binding:
    """Which hosted tensors a module shares, and of which it has copies.

    A module that only ever sees one layout takes its tensors from `shared` and `private`. One that
    follows a name gives its `slots`, and `link`s each to a hosted tensor. With `strict`, a later
    version may not bring tensors that the module has no place for, except those named `harmless`.
    If a library loaded the module, `convert` asks it about a version whose names are not the
    module's, `faults` gives its own reasons to refuse one, and `on_update` hears of each move.
    """

    def __init__(
        self,
        weights: Weights,
        slots: Sequence[Slot] = (),
        *,
        strict: bool = True,
        harmless: Iterable[str] = (),
        convert: Convert | None = None,
        faults: Callable[[Lease], Faults] = lambda new: {},
        on_update: Callable[[Lease], None] | None = None,
    ) -> None:
        self.weights, self.copies = weights, weights.copies()
        self.figures = figures.Figures(weights)
        # By name, the tensors of the first version.
        self.indices = {tensor.name: at for at, tensor in enumerate(weights.manifest.tensors)}
        # By the hosted tensor's name, the submodules that take it through `set_extra_state`.
        self.extra_states = weakref.WeakValueDictionary[str, torch.nn.Module]()
        # Runs the module's own loading code on a version that the module has moved to.
        self.load: Callable[[Weights], None] | None = None
        self._strict, self._convert, self._library_faults = strict, convert, faults
        self._on_update, self._has_moved = on_update, False
        # What `shared` and `private` have given out.
        self._shared = weakref.WeakValueDictionary[StorageKey, torch.UntypedStorage]()
        self._private: set[StorageKey] = set()
        self._links: list[Link] = []
        self._unlinked_sizes = {slot.name: _size(slot.tensor) for slot in slots}
        self._bare = bare_keys(place for slot in slots for place in slot.places)
        computed = (self._bare[place] for s in slots if not s.persistent for place in s.places)
        self._harmless = {*self.indices, *computed, *harmless}

    def shared(self, name: str) -> torch.Tensor:
        """A hosted tensor that nothing will write. Views of one hosted storage get one storage."""
        index = self.indices[name]
        key = self.weights.storage_key(index)
        storage = self._shared.get(key)
        if storage is None:
            storage = self._shared[key] = self.weights.storage(index)
            self.figures.shared[name] = storage.nbytes()
        return self.weights.view(index, storage)

    def private(self, name: str) -> torch.Tensor:
        """A copy of a hosted tensor that any kernel may write. A swap gives it the new values."""
        index = self.indices[name]
        _, _, size = key = self.weights.storage_key(index)
        if key not in self._private:
            self._private.add(key)
            self.figures.keep_private(name, size, figures.MAY_BE_WRITTEN)
        return self.copies.view(index, unguarded=True)

    def count_rest(self, slots: Iterable[Slot]) -> None:
        """Count as not hosted the slots that came neither from here nor from another binding."""
        shared = set(self._shared.values())
        for slot in slots:
            storage = slot.tensor.untyped_storage()
            if not (storage in shared or writes.loan_of(storage) or figures.mark_of(slot.tensor)):
                self.figures.keep_private(slot.name, slot.tensor.nbytes, figures.NOT_HOSTED)

    def names_of(self, slot: Slot) -> list[str]:
        """The names under which a checkpoint may have the slot's tensor."""
        return [name for place in slot.places for name in spellings(self._bare[place])]

    def link(self, slot: Slot, index: int | None, *, own: bool, is_made_up: bool = False) -> Link:
        """Have updates reach the slot, which now has hosted tensor `index`, or its `own` copy."""
        hosted = [] if index is None else [self.weights.manifest.tensors[index].name]
        link = Link(slot, hosted + self.names_of(slot), index, own=own, is_made_up=is_made_up)
        self._links.append(link)
        self._unlinked_sizes.pop(slot.name, None)
        if not is_made_up:
            self._harmless.update(link.names)
        return link

    def link_loaded(
        self, slots: Iterable[Slot], views: Mapping[int, torch.Tensor], missing: Collection[str]
    ) -> None:
        """Link the slots of a module that a library has filled from these views, by their index.

        The library has made up the tensors that were `missing`.
        """
        within = {view.untyped_storage().data_ptr(): index for index, view in views.items()}
        exact = {form_of(view): index for index, view in views.items()}
        # Before any storage moves to this binding's own addresses.
        places = [
            (slot, within.get(slot.tensor.untyped_storage().data_ptr()), form_of(slot.tensor))
            for slot in slots
            if slot.tensor.numel()
        ]
        for slot, storage_index, form in places:
            if storage_index is not None:
                index = exact.get(form, storage_index)
                self.copies.adopt(index, slot.tensor.untyped_storage())
                link = self.link(slot, index, own=self.weights.is_private(index) or slot.is_state)
                link.is_view = form not in exact
            elif slot.persistent:
                is_made_up = slot.name in missing or slot.name.endswith("num_batches_tracked")
                self.link(slot, None, own=slot.is_state, is_made_up=is_made_up)

    @property
    def is_on_hosted(self) -> bool:
        return any(link.index is not None for link in self._links)

    @property
    def has_views(self) -> bool:
        return any(link.is_view for link in self._links)

    def report(self) -> None:
        """Tell the daemon how much is really shared."""
        if self._links:
            self._count_links()
            recurrent.watch()
        self.figures.report()

    def _count_links(self) -> None:
        tally = self.figures
        tally.clear()
        for name, size in self._unlinked_sizes.items():
            tally.keep_private(name, size, figures.NOT_HOSTED)
        counted = set()
        for link in self._links:
            name, tensor = link.names[0], link.tensor()
            if tensor is None:
                continue
            if link.index is None:
                reason = figures.CONVERTED if link.persistent else figures.NOT_HOSTED
                # What lies in a shared build counts there.
                tally.keep_private(name, 0 if figures.mark_of(tensor) else _size(tensor), reason)
            elif link.own and self.weights.is_private(link.index):
                tally.keep_private(name, tensor.nbytes, figures.ASKED_FOR)
            elif link.is_copied:
                tally.keep_private(name, tensor.nbytes, figures.SMALL_BUFFERS)
            elif link.is_replaced():
                tally.keep_private(name, tensor.nbytes, figures.WRITTEN)
            elif (storage := tensor.untyped_storage()) not in counted:
                counted.add(storage)
                tally.share(name, storage)
                if not link.own:
                    figures.Mark(name, storage.data_ptr(), tally).put_on(storage)

    def check_can_update(self, new: Lease) -> None:
        """Refuse a version if the updated module would differ from a freshly bound one."""
        theirs = {tensor.name for tensor in new.manifest.tensors}
        faults = {
            "the module no longer has the bound tensors, after a write or as after .to(), for": [
                link.names[0] for link in self._links if link.is_changed()
            ],
            _FURTHER: [] if self._convert else self._further(theirs),
            "it lacks": sorted(set(self.extra_states) - theirs),
            "it has another shape or dtype for": [
                link.names[0]
                for link, index in self._brought(new.manifest).items()
                if not _fits(link.tensor(), new.manifest.tensors[index])
            ],
        }
        check_faults(new, faults | self._library_faults(new))

    def _brought(self, manifest: Manifest) -> dict[Link, int]:
        """The buffers that the module computed and the version has, with their indices there."""
        links = {name: link for link in self._links if link.is_computed for name in link.names}
        return {links[t.name]: at for at, t in enumerate(manifest.tensors) if t.name in links}

    def _further(self, hosted: Iterable[str]) -> list[str]:
        places = set(self._bare.values())
        return sorted(
            name
            for name in set(hosted) - self._harmless
            if (self._strict or name in places) and not is_compilers(name)
            if not name.endswith("num_batches_tracked")
        )

    def _needs_converting(self, hosted: Iterable[str]) -> bool:
        if self._convert is None:
            return False
        made = (link for link in self._links if link.index is None and link.persistent)
        return any(not link.is_made_up for link in made) or bool(self._further(hosted))

    def ties_hold(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the module can stay as it is on `tensors`: tied alike, with none to convert."""
        forms = {t.name: (t.segment, t.offset, t.storage_offset, t.strides) for t in tensors}
        tied = (link.names for link in self._links if len(link.names) > 1 and not link.is_computed)
        return not self._needs_converting(forms) and all(
            len({forms[name] for name in names if name in forms}) < 2 for names in tied
        )

    def prepare(self, weights: Weights, hosted: Mapping[str, int]) -> Callable[[], None]:
        """Check that the module fits these weights. The result updates it, and cannot fail."""
        copies = weights.copies()
        misfits = ["its tensors"]  # The verdict, if the library is needed and cannot say.
        if not self._needs_converting(hosted):
            values, misfits = self._values(weights, copies, Offer(hosted))
        if misfits and (offer := self._converted(weights, hosted)):
            values, misfits = self._values(weights, copies, offer)
        if misfits:
            why = f"{render.some(misfits)} are missing, untied, or no longer fit"
            raise _misfit(weights.lease, why)
        names = [tensor.name for tensor in weights.manifest.tensors]

        def move() -> None:
            for link, index, value in values:
                link.put(value)
                link.index, link.is_made_up = index, False
                if index is not None:
                    link.names = tuple(dict.fromkeys((*link.names, names[index])))
            self.copies, self.weights, self.figures = copies, weights, figures.Figures(weights)
            self._has_moved = True
            if self._convert:
                self._harmless.update(names)

        return move

    def _converted(self, weights: Weights, hosted: Mapping[str, int]) -> Offer | None:
        offer = self._convert(weights, hosted) if self._convert else None
        if offer is None:
            return None
        further = sorted(set(offer.unexpected) - self._harmless)
        if self._strict and further:
            raise _misfit(weights.lease, f"{_FURTHER} {render.some(further, 4)}")
        # The library knows nothing of the buffers that a published module brings.
        brought = {name for link in self._links if not link.persistent for name in link.names}
        indices = {name: hosted[name] for name in brought & hosted.keys()}
        return Offer({**indices, **offer.indices}, offer.converted)

    def _values(
        self, weights: Weights, copies: PrivateTensors, offer: Offer
    ) -> tuple[list[tuple[Link, int | None, torch.Tensor]], list[str]]:
        """Each link's index and value in the new version, and the names of those that have none."""
        values: list[tuple[Link, int | None, torch.Tensor]] = []
        misfits = []
        for link in self._links:
            tensor = link.tensor()
            if tensor is None or link.is_computed:  # `catch_up` writes such a buffer in place.
                continue
            found, offered = offer.find(weights, link.names)
            if not offered and link.is_made_up:
                continue
            if not offered and not link.persistent:
                values.append((link, None, tensor.detach().clone()))
            elif not offered or difference(tensor, link.names, offered) or (found and link.is_view):
                misfits.append(link.names[0])
            elif not found:
                values.append((link, None, offered[0].detach().to(tensor.device, copy=link.own)))
            elif weights.is_split and offered[0].device != tensor.device:
                misfits.append(f"{link.names[0]} (now on {offered[0].device})")
            else:
                values.append((link, found[0], copies.view(found[0], unguarded=link.is_copied)))
        return values, misfits

    def catch_up(self) -> None:
        """After an update: give the new values to the tensors that are not in shared memory."""
        for link in self._links:
            if link.index is not None and link.is_reassigned():
                link.put(self.copies.view(link.index))
        brought = self._brought(self.weights.manifest)
        for link in self._links:
            if link in brought:
                link.overwrite(self.weights.view(brought[link]))
            elif link.own_values is not None and link.is_computed:
                link.overwrite(None)
        self.set_extra_states()
        if self.load:
            self.load(self.weights)
        if self._on_update:
            self._on_update(self.weights.lease)
        # After a swap of untouched tensors the figures stand, and calls are waiting.
        if self._has_moved or any(link.own for link in self._links):
            self._has_moved = False
            self.report()

    def set_extra_states(self) -> None:
        owners = dict(self.extra_states)
        for index, entry in enumerate(self.weights.manifest.tensors):
            if entry.name in owners:
                # A copy on the host, as torch.load would give, which the module may keep.
                owners[entry.name].set_extra_state(self.weights.view(index).to("cpu", copy=True))


def _fits(buffer: torch.Tensor | None, entry: Tensor) -> bool:
    hosted = entry.shape, f"torch.{entry.dtype}"
    return buffer is None or (buffer.shape, str(buffer.dtype)) == hosted


def _size(tensor: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize


def check_faults(new: Lease, faults: Faults) -> None:
    for fault, names in faults.items():
        if names:
            raise _misfit(new, f"{fault} {render.some(names, 4)}")


def _misfit(new: Lease, why: str) -> MismatchError:
    version = f"{new.model.name}@{new.model.version}"
    remedy = "restart the process on that version, or attach it and bind afresh"
    return MismatchError(render.plain(f"a bound module cannot move to {version}: {why}; {remedy}"))
