"""A run's possession of its leases, in or outside a worker."""
