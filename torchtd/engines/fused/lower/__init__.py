"""Follows the tape, element by element, to the scalar program of one lane."""
