"""The networks: one decoder that every family configures, and T5. data/batch.py names the array axes."""
