"""The machine that jaxft runs on: its files, buckets, cache folder, CPUs and terminal."""
