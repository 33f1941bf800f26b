"""Generating text from a model: greedily, by sampling, or by beam search."""
