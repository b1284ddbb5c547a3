"""Selects and loads the backend for a tensor's framework and device."""
