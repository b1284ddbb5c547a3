"""`serveops bench`: times every op beside its baselines."""
