"""The scalar program that lowering makes, and the pass that cuts it into phases."""
