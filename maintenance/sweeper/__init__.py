"""A worker's background duties. `celery/worker.py` starts them."""
