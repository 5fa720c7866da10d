"""The incident in miniature: two long jobs that are always due, and a short one that matters."""

PERIODS = {"sync": 0.5, "summary": 0.5, "backup": 3}
LOCK = "heavy"
BACKUP_SECONDS = 0.2
UNIT_SECONDS = 0.05
#: A long job's units: about 1 s, but varied so that its end does not fall into step with beat.
LONG_JOB_UNITS = (18, 22)
#: The gate that opens when the replay is over, and beat sends no more.
OVER = "over"
