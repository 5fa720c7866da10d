"""What operators see, whatever the surface. It only reads."""
