"""What a run gives back, and its files."""
