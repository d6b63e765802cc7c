"""Takes a run from its arguments to its result, in parts that fit in memory or on a worker."""
