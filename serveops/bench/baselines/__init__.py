"""Other implementations of each op: plain torch, NumPy and other libraries."""
