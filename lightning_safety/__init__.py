"""Exact parallelism and safety callbacks for fine-tuning Hugging Face models with Lightning."""
