# Cases that span weeks, and so are evaluated only once an hour.
rule_files: [alerts.yml]
evaluation_interval: 1h
tests:
  - name: no labels come at weekends, and in the second week half of them stop
    interval: 1h
    input_series:
      - {series: 'up{job="streamnb"}', values: 1x240}
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="scored"}
        values: 0+1000x240
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="joined"}
        values: 0x47 0+10x119 1200x47 1200+5x24
    promql_expr_test:
      - {expr: &fading 'count(ALERTS{alertname="StreamNBRareClassFading"})', eval_time: 215h, exp_samples: []}
      - {expr: *fading, eval_time: 240h, exp_samples: [{labels: '{}', value: 1}]}
