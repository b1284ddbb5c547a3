"""M-RoPE settings, and how they are read from a Hugging Face config."""
