# Example Prometheus alerts for paceline. The thresholds are places to start from.
groups:
  - name: paceline
    rules:
      - alert: PacelineRefusesMuch
        expr: |
          sum by (route) (rate(paceline_requests_total{outcome="refused"}[5m]))
            / sum by (route) (rate(paceline_requests_total{outcome!="drained"}[5m])) > 0.2
        for: 10m
        annotations:
          summary: "Over a fifth of the requests on {{ $labels.route }} get 429."
      - alert: PacelineIsThrottled
        expr: sum by (route) (rate(paceline_upstream_throttles_total[5m])) > 0.1
        for: 10m
        annotations:
          summary: "The upstream keeps throttling {{ $labels.route }}, so the policy's limit may be too high."
      - alert: PacelineQueueIsLate
        expr: paceline_queue_oldest_age_seconds > 900
        annotations:
          summary: "A message has waited for over 15 minutes."
      - alert: PacelineSenderIsHeld
        expr: paceline_queue_held_senders > 0
        for: 5m
        annotations:
          summary: "A sender is paused, stopped or halted. `paceline queue` says why."
      - alert: PacelineHasUnknownMessages
        expr: paceline_queue_messages{state="unknown"} > 0
        for: 30m
        annotations:
          summary: "Some messages may or may not have arrived, and wait to be settled."
      - alert: PacelineCannotWrite
        expr: paceline_store_up == 0
        for: 1m
        annotations:
          summary: "The {{ $labels.store }} store is away, or cannot write."
      - alert: PacelinePolicyIsStale
        expr: paceline_policy_reload_failed == 1
        for: 5m
        annotations:
          summary: "The last reload was refused, and the old policy is still in force."
