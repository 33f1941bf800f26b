"""Scoring a model: held-out loss, and the answers that it generates."""
