"""Turns a grammar and a vocabulary into exact distances and masks. See docs/architecture.md."""
