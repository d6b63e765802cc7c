"""Recorded episodes: reading them, making them, and learning from them."""
