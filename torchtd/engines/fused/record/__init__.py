"""Runs the step once, and puts what it does on a tape."""
