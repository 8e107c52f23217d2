"""Putting eager PyTorch modules on shared weights."""
