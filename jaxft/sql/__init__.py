"""Databases: schemas, values, and running untrusted queries. It knows nothing of BIRD or training."""
