# Each alert has a runbook in docs/alerts.md and cases in a *.test.yml file.
#
# Processes with the same `namespace` (if any) and `job` are taken to share one model, so give each
# streamnb name a scrape job of its own, with a name that starts with "streamnb".
groups:
  - name: streamnb-model
    rules:
      # 0 is a perfect model, and 1 is no better than guessing by class frequency.
      - record: job:streamnb_log_loss:ratio_to_prior
        expr: |
          max by (namespace, job) (streamnb_log_loss{predictor="model"})
          / max by (namespace, job) (streamnb_log_loss{predictor="prior"})

      - record: job_feature:streamnb_missing_values:share5m
        expr: |
          sum by (namespace, job, feature) (rate(streamnb_missing_values_total[5m]))
          / on (namespace, job) group_left ()
          (sum by (namespace, job) (rate(streamnb_records_total{outcome="scored"}[5m])) > 0)

      # The learner comes to agree with flipped labels within a few thousand of them, which may take
      # only seconds. So for a model that is usually good, even a moment counts. A few unlucky events
      # do not: the model must be behind by 30 nats, as for the counter.
      - alert: StreamNBModelWorseThanPrior
        expr: |
          job:streamnb_log_loss:ratio_to_prior > 1
            unless max by (namespace, job) (streamnb_excess_log_loss) <= 30
          or sum by (namespace, job) (increase(streamnb_worse_than_prior_total[5m])) > 0
            and avg_over_time(job:streamnb_log_loss:ratio_to_prior[1d]) < 0.8
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The model has predicted recent labels worse than the class frequencies did.
          runbook: docs/alerts.md#streamnbmodelworsethanprior

      # Flipped labels that come a few at a time are learned before they move the log loss enough.
      - alert: StreamNBModelSurprised
        expr: sum by (namespace, job) (increase(streamnb_surprises_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The model was confident and wrong on a run of labels.
          runbook: docs/alerts.md#streamnbmodelsurprised

      - record: job_outcome:streamnb_records:increase1d
        expr: |
          sum by (namespace, job, outcome) (
            increase(streamnb_records_total{role!="server", outcome=~"joined|scored"}[1d])
          )

      - record: job:streamnb_joined:share1d
        expr: |
          job_outcome:streamnb_records:increase1d{outcome="joined"}
          / on (namespace, job) (job_outcome:streamnb_records:increase1d{outcome="scored"} > 0)

      # A rare class's labels can slip away so slowly that the log loss never moves. The learner
      # cannot tell under provisional labels, so a day is also held against the same day a week ago.
      # The 6 hours allow for a daily batch that is late.
      - alert: StreamNBRareClassFading
        expr: |
          sum by (namespace, job) (increase(streamnb_shortfalls_total[15m])) > 0
          or max_over_time(job:streamnb_joined:share1d[6h])
            < 0.6 * min_over_time(job:streamnb_joined:share1d[6h] offset 1w)
            and on (namespace, job) job_outcome:streamnb_records:increase1d{outcome="joined"} offset 1w > 100
        labels: {severity: warning}
        annotations:
          summary: Far fewer real labels come than an older version, or the last week, would suggest.
          runbook: docs/alerts.md#streamnbrareclassfading

      - alert: StreamNBModelQualityDropped
        expr: |
          avg_over_time(job:streamnb_log_loss:ratio_to_prior[15m])
          - avg_over_time(job:streamnb_log_loss:ratio_to_prior[1d]) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Log loss is well above its level of the last day.
          runbook: docs/alerts.md#streamnbmodelqualitydropped

      - alert: StreamNBModelMiscalibrated
        expr: max by (namespace, job) (streamnb_calibration_error{predictor="model"}) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Confidence and accuracy are more than 10 points apart.
          runbook: docs/alerts.md#streamnbmodelmiscalibrated

      - alert: StreamNBLabelsStopped
        expr: max by (namespace, job) (streamnb_labels_stopped) > 0
        labels: {severity: critical}
        annotations:
          summary: Every event gets the default label, and the model is learning that.
          runbook: docs/alerts.md#streamnblabelsstopped

      # Every class of the model has this series, even if it is never predicted.
      - alert: StreamNBNewClass
        expr: |
          group by (namespace, job, class) (streamnb_predictions_total)
          unless on (namespace, job, class) last_over_time(streamnb_predictions_total[1d] offset 1h)
          and on (namespace, job) last_over_time(streamnb_predictions_total[1d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: The model has a class that it did not have an hour ago.
          runbook: docs/alerts.md#streamnbnewclass

      - alert: StreamNBFeaturesLost
        expr: max by (namespace, job) (streamnb_missing_features) > 0
        labels: {severity: warning}
        annotations:
          summary: Most events lack features that most labelled events had.
          runbook: docs/alerts.md#streamnbfeatureslost

      # Against the feature's own past, since some features are always sparse.
      - alert: StreamNBFeatureWentMissing
        expr: |
          job_feature:streamnb_missing_values:share5m
          - avg_over_time(job_feature:streamnb_missing_values:share5m[1d]) > 0.3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A feature is missing from far more events than usual.
          runbook: docs/alerts.md#streamnbfeaturewentmissing

      - alert: StreamNBModelStale
        expr: |
          min by (namespace, job) (streamnb_model_age_seconds{role="learner"}) > 86400
          unless on (namespace, job) streamnb_learning_paused == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Nothing has been learned for a day.
          runbook: docs/alerts.md#streamnbmodelstale

      - alert: StreamNBLearningPaused
        expr: max by (namespace, job) (streamnb_learning_paused) == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: Learning has been paused for 4 hours.
          runbook: docs/alerts.md#streamnblearningpaused

      - alert: StreamNBScorerOnOldModel
        expr: |
          streamnb_model_version{role=~"scorer|server"}
          < on (namespace, job) group_left
          max by (namespace, job) (streamnb_model_version{role="learner"} offset 2m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A scorer is not picking up new versions, and would miss a rollback too.
          runbook: docs/alerts.md#streamnbscoreronoldmodel

  - name: streamnb-service
    rules:
      # A role is expected if it was seen in the last day, since a pod that is gone has no `up`.
      - alert: StreamNBNoScorer
        expr: |
          group by (namespace, job, role) (last_over_time(streamnb_ready{role=~"scorer|server"}[1d]))
          unless on (namespace, job, role) (
            streamnb_ready{role="server"} == 1
            or streamnb_ready == 1 and ignoring (state) streamnb_tasks{state="running"} > 0
          )
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.role }} is at work, so events are not being scored.
          runbook: docs/alerts.md#streamnbnoscorer

      - record: job:streamnb_scorer_records:increase15m
        expr: |
          sum by (namespace, job) (
            increase(streamnb_records_total{role="scorer"}[15m]) or 0 * streamnb_ready{role="scorer"}
          )

      # A silence counts only where events came steadily for an hour on either side a week before,
      # or in the first week a day before. So nights, weekends and batches raise nothing.
      - alert: StreamNBEventsStopped
        expr: |
          job:streamnb_scorer_records:increase15m == 0
          and (
            min_over_time(job:streamnb_scorer_records:increase15m[2h] offset 6d23h)
              and job:streamnb_scorer_records:increase15m offset 7d1h
            or min_over_time(job:streamnb_scorer_records:increase15m[2h] offset 23h)
              and job:streamnb_scorer_records:increase15m offset 1d1h
          ) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No event has reached a scorer for 20 minutes, at a time that is usually busy.
          runbook: docs/alerts.md#streamnbeventsstopped

      - alert: StreamNBNoEnricher
        expr: |
          group by (namespace, job) (last_over_time(streamnb_active{role="enricher"}[1d]))
          unless on (namespace, job) streamnb_active{role="enricher"} == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No enricher is active, so no event is scored.
          runbook: docs/alerts.md#streamnbnoenricher

      - alert: StreamNBHistoryFull
        expr: |
          sum by (namespace, job) (
            increase(streamnb_history_dropped_keys_total{reason="evicted"}[1h])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: The history is at max_keys, and forgets keys before they expire.
          runbook: docs/alerts.md#streamnbhistoryfull

      - alert: StreamNBNoLeader
        expr: |
          group by (namespace, job, role) (last_over_time(streamnb_active{role!="enricher"}[1d]))
          unless on (namespace, job, role) streamnb_active == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No {{ $labels.role }} is active.
          runbook: docs/alerts.md#streamnbnoleader

      - alert: StreamNBDown
        expr: up{job=~"streamnb.*"} == 0 or absent(up{job=~"streamnb.*"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot reach a streamnb process.
          runbook: docs/alerts.md#streamnbdown

      - alert: StreamNBStalled
        expr: streamnb_step_age_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.role }} has stopped making progress.
          runbook: docs/alerts.md#streamnbstalled

      - alert: StreamNBInterrupted
        expr: rate(streamnb_interruptions_total[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.role }} keeps dropping its work and starting again.
          runbook: docs/alerts.md#streamnbinterrupted

      - alert: StreamNBThrottled
        expr: rate(streamnb_throttled_commits_total[2m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A quota holds the {{ $labels.role }} back.
          runbook: docs/alerts.md#streamnbthrottled

      # A counter first appears with its first records, which `increase` alone would miss.
      - record: instance:streamnb_records:increase15m
        expr: |
          streamnb_records_total unless last_over_time(streamnb_records_total[1d] offset 15m)
            and on (namespace, job) up offset 15m
          or increase(streamnb_records_total[15m])

      # A joiner's labels may be a tiny share of its records, so they are also counted by themselves.
      # It only skips an event whose schema it cannot get, which a scorer may well have read.
      - alert: StreamNBDeadLetters
        expr: |
          sum by (namespace, job, role) (instance:streamnb_records:increase15m{outcome="dead_lettered"})
          / sum by (namespace, job, role) (instance:streamnb_records:increase15m) > 0.01
            and sum by (namespace, job, role) (instance:streamnb_records:increase15m{outcome="dead_lettered"}) > 5
          or sum by (namespace, job, role) (
            rate(streamnb_records_total{role="joiner", outcome="dead_lettered", reason!="unmatched_label"}[1h])
          ) / sum by (namespace, job, role) (
            rate(streamnb_records_total{outcome=~"joined|dead_lettered"}[1h])
          ) > 0.1
            and sum by (namespace, job, role) (increase(streamnb_records_total{outcome="dead_lettered"}[1h])) > 10
          or sum by (namespace, job, role) (
            rate(streamnb_records_total{role="joiner", reason=~"no_registry|unknown_schema"}[1h])
          ) / sum by (namespace, job, role) (rate(streamnb_records_total[1h])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} refuses {{ $value | humanizePercentage }} of its records.
          runbook: docs/alerts.md#streamnbdeadletters

      # A backlog is measured in minutes of work, so that one threshold suits any rate.
      - alert: StreamNBLagging
        expr: |
          sum by (namespace, job, role) (streamnb_lag_records) > 1000
          unless (
            sum by (namespace, job, role) (streamnb_lag_records)
            < 120 * sum by (namespace, job, role) (rate(streamnb_records_total[5m]))
          )
          unless on (namespace, job, role) streamnb_learning_paused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} is more than 2 minutes of work behind.
          runbook: docs/alerts.md#streamnblagging

      - alert: StreamNBSlow
        expr: |
          histogram_quantile(
            0.99, sum by (namespace, job, le) (rate(streamnb_latency_seconds_bucket[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of events wait over 5 seconds for their posterior.
          runbook: docs/alerts.md#streamnbslow

  - name: streamnb-join
    rules:
      # A label is dead-lettered only when its window ends, weeks later, so count those that wait.
      - record: job:streamnb_labels_without_event:increase30m
        expr: |
          sum by (namespace, job) (
            delta(streamnb_join_pending{kind="label"}[30m])
            or increase(streamnb_records_total{reason="unmatched_label"}[30m])
          )

      - alert: StreamNBLabelsUnmatched
        expr: |
          job:streamnb_labels_without_event:increase30m > 10
          unless job:streamnb_labels_without_event:increase30m
            < 0.25 * sum by (namespace, job) (increase(streamnb_records_total{outcome="joined"}[30m]))
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: More than a fifth of the labels find no event.
          runbook: docs/alerts.md#streamnblabelsunmatched
