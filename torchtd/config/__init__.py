"""What a user declares: components, their settings, and sweeps over them."""
