# For compose.yaml, whose DNS gives one address for each replica of a service.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: streamnb
    dns_sd_configs:
      - names: [learner, scorer, joiner, enricher, server]
        type: A
        port: 8080
        refresh_interval: 10s
