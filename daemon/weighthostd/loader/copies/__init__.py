"""Copying and comparing bytes between files, host memory and GPUs."""
