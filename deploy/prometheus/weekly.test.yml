# Cases that span weeks, and so are evaluated only once an hour.
rule_files: [alerts.yml]
evaluation_interval: 1h
tests:
  - name: no labels come at weekends, and in the second week half of them stop
    interval: 1h
    input_series:
      - {series: 'up{job="streamnb"}', values: 1x250}
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="scored"}
        values: 0+1000x250
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="joined"}
        values: 0x47 0+10x119 1200x47 1200+5x34
    promql_expr_test:
      - {expr: &fading 'count(ALERTS{alertname="StreamNBRareClassFading"})', eval_time: 215h, exp_samples: []}
      - {expr: *fading, eval_time: 248h, exp_samples: [{labels: '{}', value: 1}]}

  - name: a day's batch of labels comes two hours late, and servers begin to take requests
    interval: 1h
    input_series:
      - {series: 'up{job="streamnb"}', values: 1x250}
      - series: streamnb_records_total{job="streamnb", role="scorer", outcome="scored"}
        values: 0+1000x250
      - series: streamnb_records_total{job="streamnb", role="server", outcome="scored"}
        values: 0x180 0+5000x70
      - series: streamnb_records_total{job="streamnb", role="joiner", outcome="joined"}
        values: 0x11 200x23 400x23 600x23 800x23 1000x23 1200x23 1400x23 1600x25 1800x21 2000x23
    promql_expr_test:
      - {expr: 'count(count_over_time(ALERTS{alertname="StreamNBRareClassFading"}[10d]))', eval_time: 240h, exp_samples: []}
