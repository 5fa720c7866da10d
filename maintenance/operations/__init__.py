"""What operators do, whatever the surface."""
