# promtool test rules deploy/prometheus/alerts.test.yml
#
# Series have one value a minute. Each check lists every alert that fires at that time, so it also
# shows that the others stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: flipped labels, then a rollback
    interval: 1m
    input_series:
      - &up {series: 'up{job="streamnb"}', values: 1x300}
      - series: streamnb_log_loss{job="streamnb", predictor="model"}
        values: 0.2x9 3x2 0.2x9
      - series: streamnb_log_loss{job="streamnb", predictor="prior"}
        values: 0.69x30
    promql_expr_test:
      - expr: &firing count by (alertname, role, feature) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="StreamNBModelWorseThanPrior"}', value: 1}
      - {expr: *firing, eval_time: 13m, exp_samples: []}

  - name: flipped labels are learned between two scrapes
    interval: 1m
    input_series:
      - *up
      - series: streamnb_log_loss{job="streamnb", predictor="model"}
        values: 0.2x20
      - series: streamnb_log_loss{job="streamnb", predictor="prior"}
        values: 0.69x20
      - series: streamnb_worse_than_prior_total{job="streamnb"}
        values: 0x9 3x10
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="StreamNBModelWorseThanPrior"}', value: 1}
      - {expr: *firing, eval_time: 16m, exp_samples: []}

  - name: flipped labels come a few at a time
    interval: 1m
    input_series:
      - *up
      - series: streamnb_surprises_total{job="streamnb"}
        values: 0x9 3x30
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="StreamNBModelSurprised"}', value: 1}
      - {expr: *firing, eval_time: 26m, exp_samples: []}

  - name: a rare class's labels slowly go missing
    interval: 1m
    input_series:
      - *up
      - series: streamnb_shortfalls_total{job="streamnb"}
        values: 0x9 3x30
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="StreamNBRareClassFading"}', value: 1}
      - {expr: *firing, eval_time: 26m, exp_samples: []}

  - name: a few misses of a rare class put the model behind the prior, and then many
    interval: 1m
    input_series:
      - *up
      - series: streamnb_log_loss{job="streamnb", predictor="model"}
        values: 0.024x9 0.05x10
      - series: streamnb_log_loss{job="streamnb", predictor="prior"}
        values: 0.02x20
      - series: streamnb_excess_log_loss{job="streamnb", role="learner"}
        values: -200x9 600x10
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="StreamNBModelWorseThanPrior"}', value: 1}

  - name: a weak model falls behind the prior for a moment
    interval: 1m
    input_series:
      - *up
      - series: streamnb_log_loss{job="streamnb", predictor="model"}
        values: 0.65x20
      - series: streamnb_log_loss{job="streamnb", predictor="prior"}
        values: 0.69x20
      - series: streamnb_worse_than_prior_total{job="streamnb"}
        values: 0x9 3x10
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}

  - name: one model is not compared with another's prior
    interval: 1m
    input_series:
      - *up
      - series: streamnb_log_loss{job="streamnb", predictor="model"}
        values: 0.9x10
      - series: streamnb_log_loss{job="streamnb", predictor="prior"}
        values: 1.1x10
      - series: streamnb_log_loss{job="streamnb-other", predictor="model"}
        values: 0.1x10
      - series: streamnb_log_loss{job="streamnb-other", predictor="prior"}
        values: 0.3x10
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}

  - name: a model that gets worse but still beats the prior
    interval: 1m
    input_series:
      - *up
      - series: streamnb_log_loss{job="streamnb", predictor="model"}
        values: 0.2x119 0.55x40
      - series: streamnb_log_loss{job="streamnb", predictor="prior"}
        values: 0.69x160
    promql_expr_test:
      - {expr: *firing, eval_time: 119m, exp_samples: []}
      - expr: *firing
        eval_time: 140m
        exp_samples:
          - {labels: '{alertname="StreamNBModelQualityDropped"}', value: 1}

  - name: lasting overconfidence
    interval: 1m
    input_series:
      - *up
      - series: streamnb_calibration_error{job="streamnb", predictor="model"}
        values: 0.03x39 0.15x40
      - series: streamnb_calibration_error{job="streamnb", predictor="prior"}
        values: 0.2x80
    promql_expr_test:
      - {expr: *firing, eval_time: 65m, exp_samples: []}
      - expr: *firing
        eval_time: 71m
        exp_samples:
          - {labels: '{alertname="StreamNBModelMiscalibrated"}', value: 1}

  - name: only default labels come, and then a producer renames its fields
    interval: 1m
    input_series:
      - *up
      - series: streamnb_labels_stopped{job="streamnb", role="learner"}
        values: 0x4 1x4 0x10
      - series: streamnb_missing_features{job="streamnb"}
        values: 0x14 5x5
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="StreamNBLabelsStopped"}', value: 1}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="StreamNBFeaturesLost"}', value: 1}

  - name: a renamed field beside one that is always sparse
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="scored"}
        values: 0+1000x90
      - series: streamnb_missing_values_total{job="streamnb", feature="amount"}
        values: 0x59 0+1000x30
      - series: streamnb_missing_values_total{job="streamnb", feature="coupon"}
        values: 0+900x90
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: []}
      - expr: *firing
        eval_time: 72m
        exp_samples:
          - {labels: '{alertname="StreamNBFeatureWentMissing", feature="amount"}', value: 1}

  - name: labels stop arriving
    interval: 1m
    input_series:
      - *up
      - series: streamnb_model_age_seconds{job="streamnb", role="learner"}
        values: 85800+60x30
      - series: streamnb_learning_paused{job="streamnb", role="learner"}
        values: 0x30
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 27m
        exp_samples:
          - {labels: '{alertname="StreamNBModelStale"}', value: 1}

  - name: a forgotten pause explains the old model and the backlog
    interval: 1m
    input_series:
      - *up
      - series: streamnb_learning_paused{job="streamnb", role="learner"}
        values: 1x250
      - series: streamnb_model_age_seconds{job="streamnb", role="learner"}
        values: 90000+60x250
      - series: streamnb_lag_records{job="streamnb", role="learner"}
        values: 5000+5000x250
    promql_expr_test:
      - {expr: *firing, eval_time: 239m, exp_samples: []}
      - expr: *firing
        eval_time: 241m
        exp_samples:
          - {labels: '{alertname="StreamNBLearningPaused"}', value: 1}

  - name: one scorer trails by a version, and another sticks
    interval: 1m
    input_series:
      - *up
      - series: streamnb_model_version{job="streamnb", role="learner"}
        values: 100+60x30
      - series: streamnb_model_version{job="streamnb", role="scorer", instance="a"}
        values: 99+60x30
      - series: streamnb_model_version{job="streamnb", role="scorer", instance="b"}
        values: 99+60x9 639x20
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="StreamNBScorerOnOldModel", role="scorer"}', value: 1}

  - name: one scorer is never ready, and then the other goes
    interval: 1m
    input_series:
      - *up
      - series: streamnb_ready{job="streamnb", role="scorer", instance="a"}
        values: 0x30
      - series: streamnb_ready{job="streamnb", role="scorer", instance="b"}
        values: 1x9 stale
      - series: streamnb_tasks{job="streamnb", role="scorer", instance="b", state="running"}
        values: 1x9 stale
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="StreamNBNoScorer", role="scorer"}', value: 1}

  - name: a ready scorer waits for an enricher that starts late, and then the only server goes
    interval: 1m
    input_series:
      - *up
      - series: streamnb_ready{job="streamnb", role="scorer", instance="a"}
        values: 1x30
      - series: streamnb_tasks{job="streamnb", role="scorer", instance="a", state="running"}
        values: 0x9 1x20
      - series: streamnb_ready{job="streamnb", role="server", instance="b"}
        values: 1x14 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="StreamNBNoScorer", role="scorer"}', value: 1}
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="StreamNBNoScorer", role="server"}', value: 1}

  - name: a learner hands over, and the only joiner goes
    interval: 1m
    input_series:
      - *up
      - series: streamnb_active{job="streamnb", role="learner", instance="a"}
        values: 1x9 stale
      - series: streamnb_active{job="streamnb", role="learner", instance="b"}
        values: 0x10 1x20
      - series: streamnb_active{job="streamnb", role="joiner", instance="c"}
        values: 1x9 stale
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="StreamNBNoLeader", role="joiner"}', value: 1}

  - name: a restart, and later a process that stays down
    interval: 1m
    input_series:
      - series: up{job="streamnb", instance="a"}
        values: 1 1 0 0 1x5 0x10
      - series: up{job="other"}
        values: 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="StreamNBDown"}', value: 1}

  - name: nothing is scraped
    interval: 1m
    input_series:
      - series: up{job="other"}
        values: 1x10
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="StreamNBDown"}', value: 1}

  - name: a loop hangs
    interval: 1m
    input_series:
      - *up
      - series: streamnb_step_age_seconds{job="streamnb", role="scorer"}
        values: 0.1x9 60+60x10
    promql_expr_test:
      - {expr: *firing, eval_time: 11m, exp_samples: []}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="StreamNBStalled", role="scorer"}', value: 1}

  - name: a rebalance, and later an outage
    interval: 1m
    input_series:
      - *up
      - series: streamnb_interruptions_total{job="streamnb", role="scorer"}
        values: 0 0 3x12 3+50x10
    promql_expr_test:
      - {expr: *firing, eval_time: 8m, exp_samples: []}
      - expr: *firing
        eval_time: 22m
        exp_samples:
          - {labels: '{alertname="StreamNBInterrupted", role="scorer"}', value: 1}

  - name: a quota slows a burst, and later all traffic
    interval: 1m
    input_series:
      - *up
      - series: streamnb_throttled_commits_total{job="streamnb", role="scorer"}
        values: 0 10 20x20 20+10x30
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="StreamNBThrottled", role="scorer"}', value: 1}

  - name: a few bad events, and then many
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="scored"}
        values: 0+1000x50
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="dead_lettered", reason="bad_json"}
        values: 0+2x19 40+100x30
    promql_expr_test:
      - {expr: *firing, eval_time: 25m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="StreamNBDeadLetters", role="scorer"}', value: 1}

  - name: a joiner refuses half of the labels, which are few among its records
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="defaulted"}
        values: 0+10000x90
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="joined"}
        values: 0+80x59 4760+40x30
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="dead_lettered", reason="bad_id"}
        values: 0+1x59 100+40x30
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: []}
      - expr: *firing
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="StreamNBDeadLetters", role="joiner"}', value: 1}

  - name: a joiner cannot get the schema of a twentieth of the events
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="defaulted"}
        values: 0+1000x30
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="skipped", reason="unknown_schema"}
        values: 0+50x30
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="StreamNBDeadLetters", role="joiner"}', value: 1}

  - name: one label is refused while no other comes
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="defaulted"}
        values: 0+1000x60
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="dead_lettered", reason="bad_id"}
        values: 0x10 1x50
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: the same backlog is seconds of a scorer's work and an hour of the learner's
    interval: 1m
    input_series:
      - *up
      - series: streamnb_lag_records{job="streamnb", role="scorer"}
        values: 60000x20
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="scored"}
        values: 0+600000x20
      - series: streamnb_lag_records{job="streamnb", role="learner"}
        values: 60000x20
      - series: streamnb_records_total{job="streamnb", role="learner", outcome="learned"}
        values: 0+1000x20
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="StreamNBLagging", role="learner"}', value: 1}

  - name: a backlog that nothing has ever been taken from
    interval: 1m
    input_series:
      - *up
      - series: streamnb_lag_records{job="streamnb", role="joiner"}
        values: 60000x20
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="StreamNBLagging", role="joiner"}', value: 1}

  - name: a tenth of the events become slow
    interval: 1m
    input_series:
      - *up
      - series: streamnb_latency_seconds_bucket{job="streamnb", le="5.0"}
        values: 0+1000x19 20000+900x20
      - series: streamnb_latency_seconds_bucket{job="streamnb", le="10.0"}
        values: 0+1000x40
      - series: streamnb_latency_seconds_bucket{job="streamnb", le="+Inf"}
        values: 0+1000x40
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="StreamNBSlow"}', value: 1}

  - name: a few labels come early, and then the ids stop matching
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="joined"}
        values: 0+100x69 7000x60
      - series: streamnb_join_pending{job="streamnb", kind="label"}
        values: 0+5x69 350+100x60
    promql_expr_test:
      - {expr: *firing, eval_time: 69m, exp_samples: []}
      - expr: *firing
        eval_time: 110m
        exp_samples:
          - {labels: '{alertname="StreamNBLabelsUnmatched"}', value: 1}

  - name: rare labels expire as fast as they come, among many events
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="defaulted"}
        values: 0+100000x60
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="dead_lettered", reason="unmatched_label"}
        values: 0+10x60
      - series: streamnb_join_pending{job="streamnb", kind="label"}
        values: 5000x60
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="StreamNBLabelsUnmatched"}', value: 1}

  - name: keys expire, then the history fills up, and at last only a standby enricher is left
    interval: 1m
    input_series:
      - *up
      - series: streamnb_history_dropped_keys_total{job="streamnb", reason="expired"}
        values: 0+100x60
      - series: streamnb_history_dropped_keys_total{job="streamnb", reason="evicted"}
        values: 0x20 5000x40
      - series: streamnb_active{job="streamnb", role="enricher"}
        values: 1x40 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="StreamNBHistoryFull"}', value: 1}
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="StreamNBHistoryFull"}', value: 1}
          - {labels: '{alertname="StreamNBNoEnricher"}', value: 1}

  - name: a first batch of events is refused whole, and then one batch of labels finds no event
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="enricher", outcome="enriched"}
        values: 9000x120
      - series: streamnb_records_total{job="streamnb", role="enricher", outcome="dead_lettered", reason="bad_time"}
        values: _x30 5000x90
      - series: streamnb_join_pending{job="streamnb", kind="label"}
        values: 0x60 5000x60
    promql_expr_test:
      - expr: *firing
        eval_time: 42m
        exp_samples:
          - {labels: '{alertname="StreamNBDeadLetters", role="enricher"}', value: 1}
      - {expr: *firing, eval_time: 50m, exp_samples: []}
      - expr: *firing
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="StreamNBLabelsUnmatched"}', value: 1}

  - name: a scorer is replaced, and later a misspelt label becomes a class
    interval: 1m
    input_series:
      - *up
      - series: streamnb_predictions_total{job="streamnb", instance="old", class="late"}
        values: 0+10x70 stale
      - series: streamnb_predictions_total{job="streamnb", instance="new", class="late"}
        values: _x72 0+10x100
      - series: streamnb_predictions_total{job="streamnb", instance="new", class="laet"}
        values: _x100 0x72
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - {expr: *firing, eval_time: 90m, exp_samples: []}
      - expr: *firing
        eval_time: 110m
        exp_samples:
          - {labels: '{alertname="StreamNBNewClass"}', value: 1}
      - {expr: *firing, eval_time: 165m, exp_samples: []}

  - name: Prometheus is new beside old dead letters, and later a quiet scorer refuses one record
    interval: 1m
    input_series:
      - *up
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="scored"}
        values: 100000+4x90
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="dead_lettered", reason="bad_json"}
        values: 20000x60 20001x30
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - {expr: *firing, eval_time: 73m, exp_samples: []}
