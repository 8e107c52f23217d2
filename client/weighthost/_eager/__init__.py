"""Putting eager PyTorch modules on shared weights.

`slots` lists a module's tensors. A `Binding` records which of them lie in hosted weights, tells the
daemon how much is shared (`figures`), and moves them to each later version. `bind` fills a module
by the tensors' names. `description` fills one from what another process's loader made of it. A
module that a library has filled from the shared views is found out by `Binding.link_loaded`.

Afterwards `hooks` sees the module's calls, so that no update interrupts one, and `writes` gives the
process its own copy of a tensor that it writes.
"""
