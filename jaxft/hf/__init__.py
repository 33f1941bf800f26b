"""Reading Hugging Face folders: a model's config, tokenizer and tensors, and PEFT adapters' files."""
