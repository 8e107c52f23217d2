"""Running a `.pt2` on weights that it does not own.

A `Program` is an AOTInductor package's compiled code. It gives torch's runner views of the shared
weights, and private copies of those that the code may write. torch opens the code by path, through
`files`. An `Exported` does the same for a `torch.export.save` archive's graph.
"""
