"""Having transformers, diffusers and sentence-transformers load onto shared weights.

The library always does the loading, and we take over one `Step` of it: the one that fills the empty
module. `transformers` and `diffusers` describe their step, and `libraries` patches it. Under
`weightctl run`, one process performs the step on the files, for all. For
`weighthost.from_pretrained` (in `pretrained`), `names` finds the hosted model, and `hosted` gives
the library a `folder` of its small files and performs the step on its tensors. `reloading` then
updates the result.
"""
