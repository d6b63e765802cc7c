"""One transition and its update, for a whole batch of learners."""
