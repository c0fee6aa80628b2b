rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: wedgewatch_severity{instance="gpu7", job_name="chat", user="llm"}
        values: 0 2 0 1x14
      - series: wedgewatch_verdict{instance="gpu7", job_name="chat", user="llm", verdict="healthy", cause="progress"}
        values: 1 stale 1x15
      - series: wedgewatch_verdict{instance="gpu7", job_name="chat", user="llm", verdict="deadlock", cause="cycle"}
        values: _ 1 stale
      - series: wedgewatch_last_look_timestamp_seconds{instance="gpu7"}
        values: 0+60x9 540x7
    alert_rule_test:
      - {eval_time: 0m, alertname: WedgewatchJobWedged}
      - eval_time: 1m
        alertname: WedgewatchJobWedged
        exp_alerts:
          - exp_labels: {severity: critical, instance: gpu7, job_name: chat, user: llm, verdict: deadlock, cause: cycle}
            exp_annotations:
              summary: "chat on gpu7: deadlock (cycle)"
              description: Run `wedgewatch check -v` there for the rank, the line and the specimen.
      - {eval_time: 2m, alertname: WedgewatchJobWedged}
      - {eval_time: 12m, alertname: WedgewatchJobWarning}
      - eval_time: 13m
        alertname: WedgewatchJobWarning
        exp_alerts:
          - exp_labels: {severity: warning, instance: gpu7, job_name: chat, user: llm}
            exp_annotations:
              summary: chat on gpu7 has had a warning for 10 minutes
      - {eval_time: 14m, alertname: WedgewatchNotLooking}
      - eval_time: 15m
        alertname: WedgewatchNotLooking
        exp_alerts:
          - exp_labels: {severity: warning, instance: gpu7}
            exp_annotations:
              summary: wedgewatch has not looked at gpu7 for 5 minutes
