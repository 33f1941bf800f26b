"""Helpers around training: BIRD's download, and the PyTorch converters. Only these may import torch."""
