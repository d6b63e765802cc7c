"""The scalar program, and its phases."""
