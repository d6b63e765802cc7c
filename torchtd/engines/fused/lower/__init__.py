"""Stage 2: follow the tape, element by element, to one lane's scalar program."""
