"""Compiles and caches the native libraries, from a specification for each framework and device."""
