"""Translates a JSON Schema into a grammar."""
