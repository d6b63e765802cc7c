"""Stage 1: run the step once, and put what it does on a tape."""
