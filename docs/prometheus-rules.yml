# Example alert rules. They assume that the scrape job is called "maintenance".
# Every web process gives the same answer, so `max by` makes one alert of several instances.
groups:
  - name: maintenance
    rules:
      - alert: MaintenanceStatusMissing
        expr: absent(maintenance_status_readable{job="maintenance"} == 1)
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: The state of the guarded tasks cannot be read
      - alert: MaintenanceTaskCritical
        expr: max by (task) (maintenance_task_severity and on (instance) maintenance_status_readable == 1) >= 2
        keep_firing_for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.task }} is starved, overdue, failing, stalled or unknown"
      - alert: MaintenanceTaskWarning
        expr: max by (task) (maintenance_task_severity) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.task }} is overrunning, or paused past its max_wait"
      - alert: MaintenanceNobodySweeps
        expr: max by (lease) (maintenance_lease_expired_holds) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "A hold of {{ $labels.lease }} has expired, and no worker has cleared it"
