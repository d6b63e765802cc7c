"""Recorded episodes, and the readers of their tables and files."""
