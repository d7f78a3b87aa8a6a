"""From Hugging Face's files into shards, and back."""
