"""Having transformers, diffusers and sentence-transformers load onto shared weights.

The library always does the loading, and we take over one of its `steps`: the one that fills the
empty module. Under `weightctl run`, one process performs the step on the files, for all. For
`weighthost.from_pretrained`, `pretrained` finds the hosted model, and `hosted` gives the library a
folder of its small files and performs the step on its tensors. `reloading` updates the result.
"""
