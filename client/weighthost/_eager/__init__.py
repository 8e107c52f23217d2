"""Putting eager PyTorch modules on shared weights.

`slots` lists a module's tensors. A `Binding` records which of them lie in hosted weights, tells the
daemon how much is shared (`figures`), and moves them to each later version. `bind` fills a module
by the tensors' names. `description` fills one from what another process's loader made of it. A
module that a library has filled from the shared views is found out by `Binding.link_loaded`.

`aliases` finds every tensor on a storage.

Afterwards `hooks` sees the module's calls, and `outermost` the call that each is part of, so that
no update interrupts one. `derived` finds what an update would leave out of date, among all that is
`reachable` from a call. A `tripwire` sees any use of a module's tensors, for an idle process.
"""
