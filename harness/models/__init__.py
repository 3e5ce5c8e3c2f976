"""Model configs, tokenizers and weight files, from the Hugging Face hub or a directory."""
