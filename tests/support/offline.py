"""For a warm parent: the Hugging Face libraries, with neither the hub nor its cache.

They read their variables as they are imported, so a forked worker's own would come too late.
"""

import contextlib
import os

import programs

os.environ.update(programs.OFFLINE)

from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

with contextlib.suppress(ImportError):
    import sentence_transformers  # noqa: F401
