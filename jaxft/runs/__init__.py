"""A run's folder: which one it is, its lock, checkpoints, scores and log, and resuming from it."""
