"""The example site: a small shop whose heavy periodic jobs share one lease."""
