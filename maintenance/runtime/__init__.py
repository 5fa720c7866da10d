"""A run's life under a hold, in or outside a worker."""
