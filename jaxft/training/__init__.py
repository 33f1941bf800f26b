"""Changing the weights: the objective, the optimizer, one step, and the loop around it."""
