# One probed per box, each with `listen` on an address that Prometheus can reach.
# /metrics holds no model text, so it needs no token.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: probed
    scrape_interval: 30s
    static_configs:
      - targets: ["gpu1.example.org:9741", "gpu2.example.org:9741"]
