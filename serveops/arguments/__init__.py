"""Validates and converts the arguments of the public ops."""
