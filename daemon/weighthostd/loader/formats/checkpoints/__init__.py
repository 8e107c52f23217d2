"""Weights without code, with one module for each file format.

`safetensors`, `pickled` (torch.save) and `distributed` (torch.distributed.checkpoint) each say
where a file's tensors lie. The last two read their pickles as data, and let `nests` find the
weights among all that a trainer has saved. `shards` makes one checkpoint of an index's files.
"""
