"""Fine-tune Hugging Face language models in JAX, and export them back to PyTorch. See `jaxft.api`."""

__version__ = "0.1.0"
