"""Writing a tuned model for PyTorch: as merged weights, or as a PEFT folder."""
