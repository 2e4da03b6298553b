# docs/reference/monitoring.md says what each alert means and what to do about it.
groups:
  - name: nextpick
    rules:
      - alert: NextpickNoWorker
        expr: absent(nextpick_answered_total)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: No worker is reporting }
      - alert: NextpickWorkerRestarting
        expr: changes(process_start_time_seconds[15m]) > 2 and on (job, instance) nextpick_answered_total
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} keeps restarting" }
      - alert: NextpickLagging
        expr: sum by (job) (nextpick_lag) > 10000
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Workers are {{ $value }} records behind" }
      - alert: NextpickEventsLost
        expr: increase(nextpick_lost_total[1h]) > 0 or (nextpick_lost_total > 0 unless nextpick_lost_total offset 1h)
        labels: { severity: critical }
        annotations: { summary: Kafka deleted events before a worker had read them }
      - alert: NextpickSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(nextpick_latency_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations: { summary: One pick in a hundred takes over 250 ms }
      - alert: NextpickDeadLetters
        expr: >-
          sum by (job) (rate(nextpick_dead_letters_total[10m]))
          > 0.01 * sum by (job) (rate(nextpick_answered_total[10m]))
        for: 10m
        labels: { severity: warning }
        annotations: { summary: Over 1% of records cannot be read }
      - alert: NextpickFallingBack
        expr: >-
          sum by (job, feed) (rate(nextpick_fallbacks_total[10m]))
          > 0.3 * sum by (job, feed) (rate(nextpick_recommendations_total[10m]))
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Over 30% of the answers of {{ $labels.feed }} are only what is trending" }
      - alert: NextpickReleaseOutOfStep
        expr: nextpick_releases_in_step == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} cannot serve what the store says" }
      - alert: NextpickReleaseOld
        expr: min by (job, feed) (nextpick_release_age_seconds{role="live"}) > 7 * 86400
        labels: { severity: warning }
        annotations: { summary: "The live release of {{ $labels.feed }} is over a week old" }
      - alert: NextpickOwnerUnreachable
        expr: rate(nextpick_owner_failures_total[1m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} cannot ask other workers for their sessions" }
      - alert: NextpickFeedsMismatch
        expr: max by (job) (nextpick_feeds_mismatch) == 1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Workers have different feeds, so some get no partitions" }
      - alert: NextpickStateDiskFailing
        expr: nextpick_state_failing_partitions > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} cannot write its state to disk, so its memory grows" }
