"""The subcommands of `manage.py maintenance`, one module each, and what they share."""
