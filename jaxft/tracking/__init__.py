"""Showing a run to people: on the terminal, in TensorBoard and Weights & Biases, and as a web page."""
