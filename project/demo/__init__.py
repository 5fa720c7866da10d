"""`make demo`: the example site with its own beat, worker and admin."""
