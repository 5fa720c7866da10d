"""A worker's background duties, and the hooks that start them."""
