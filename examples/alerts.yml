# Prometheus rules for the textfile that --metrics-file writes and node-exporter serves.
# Add this file to `rule_files`. To test a change: promtool test rules alerts_test.yml
groups:
  - name: wedgewatch
    rules:
      # No `for`: wedgewatch has already waited, and a stop may leave the alarm in one scrape only.
      - alert: WedgewatchJobWedged
        expr: |
          wedgewatch_verdict
          and on (instance, job_name, user) wedgewatch_severity == 2
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_name }} on {{ $labels.instance }}: {{ $labels.verdict }} ({{ $labels.cause }})"
          description: Run `wedgewatch check -v` there for the rank, the line and the specimen.

      # Compiling, collecting garbage, or ranks that have begun to differ.
      - alert: WedgewatchJobWarning
        expr: wedgewatch_severity == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job_name }} on {{ $labels.instance }} has had a warning for 10 minutes"

      - alert: WedgewatchNotLooking
        expr: time() - wedgewatch_last_look_timestamp_seconds > 300
        labels:
          severity: warning
        annotations:
          summary: "wedgewatch has not looked at {{ $labels.instance }} for 5 minutes"
