"""The Celery adapter: the task class, messages, results and the worker's hooks.

`apps`, `endings` and `internals` need nothing of ours but the rules, so any layer may use them.
"""
