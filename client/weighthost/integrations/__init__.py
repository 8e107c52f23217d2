"""A folder for each outside system: Hugging Face, vLLM, Ray and torch.distributed.

Each translates between that system and the folders below, and imports the system only when it is
used. Only documented names are public.
"""
