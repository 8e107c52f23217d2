"""Presenting mapped segments as torch tensors.

A `Mapping` owns a lease and its mapped segments, and keeps their addresses through an update and
through sleep. `Weights` makes tensors that look into a mapping. Each tensor's storage refers to the
mapping's anchor, so the memory and the lease last until the last tensor has gone; `release` then
gives them back, once the GPU is done with them. The host's segments are mapped private and
writable, so the kernel copies a page for the process that writes it. On a GPU, `guard` sees a write
coming, and `writes` gives the storage a copy, at the same address if `graphs` need that.
`plain_layers` and `extensions` keep the guard from code that it would slow or break.

`devices` chooses the GPU. `awake` is the lock that keeps the process from sleeping during a use.
"""
