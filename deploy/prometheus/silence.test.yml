# Cases that span days, but need every quarter of an hour. Series have 288 values a day.
rule_files: [alerts.yml]
evaluation_interval: 15m
tests:
  - name: a steady feed stops on its second day
    interval: 5m
    input_series:
      - series: &scored streamnb_records_total{job="streamnb", role="scorer", outcome="scored"}
        values: 0+100x360 36000x12 36100+100x6
    promql_expr_test:
      - {expr: &stopped 'count(ALERTS{alertname="StreamNBEventsStopped", alertstate="firing"})', eval_time: 30h15m, exp_samples: []}
      - {expr: *stopped, eval_time: 30h45m, exp_samples: &firing [{labels: '{}', value: 1}]}
      - {expr: *stopped, eval_time: 31h15m, exp_samples: []}

  - name: events come for 12 hours a day, and on the second day they end half an hour early
    interval: 5m
    input_series:
      - series: *scored
        values: 0+100x143 14400x143 14400+100x137 28200x60
    promql_expr_test:
      - {expr: 'count(count_over_time(ALERTS{alertname="StreamNBEventsStopped"}[2d]))', eval_time: 40h, exp_samples: []}

  - name: the second day of each week is quiet, and the second week's third day stays so
    interval: 5m
    input_series:
      - series: *scored
        values: 0+100x287 28800x287 28800+100x1727 201600x330
    promql_expr_test:
      - {expr: *stopped, eval_time: 8d12h, exp_samples: []}
      - {expr: *stopped, eval_time: 9d2h, exp_samples: *firing}

  - name: events stop as the scorer restarts, so that it has no counter
    interval: 5m
    input_series:
      - series: *scored
        values: 0+100x360 stale
      - series: streamnb_ready{job="streamnb", role="scorer"}
        values: 1x380
    promql_expr_test:
      - {expr: *stopped, eval_time: 30h45m, exp_samples: *firing}
