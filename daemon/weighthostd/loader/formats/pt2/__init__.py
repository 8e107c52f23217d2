"""PyTorch's .pt2 archives: AOTInductor packages, and programs from `torch.export.save`.

`exported` reads a program, whose archive lists its tensors. A package has no such list: `table`
reads a compiled model's constants from its wrapper's source, and `library` finds their bytes in the
shared library, and the route by which a client gives the model its shared constants. `writes`
follows each constant through that source, to learn which must stay private. `package` puts these
together. `external_weights` fits a checkpoint to a package that has none.
"""
