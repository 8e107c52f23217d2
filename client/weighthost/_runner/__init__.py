"""Running a `.pt2` on weights that it does not own.

A `Program` is an AOTInductor package's compiled code. It gives torch's runner (`native`) views of
the shared weights, and private copies of those that the code may write. torch opens the code by
path, through `files`, and a `Signature` flattens a call's arguments. An `Exported` does the same
for a `torch.export.save` archive, whose graph runs as a module.
"""
