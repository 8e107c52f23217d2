"""transformers, diffusers, sentence-transformers, PEFT and torchao."""
