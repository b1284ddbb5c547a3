"""The exception type and the op table, which every layer may import."""
