"""Plugins and patches that make engines and libraries call these ops."""
