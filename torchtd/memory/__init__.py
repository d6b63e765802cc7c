"""What a rule may keep: weights, traces and past steps."""
