listen: {host: 0.0.0.0, port: 8000}
access_log: json
redis: redis://:${REDIS_PASSWORD}@redis:6379

# terminationGracePeriodSeconds in proxy.yaml must leave room for this.
timeouts: {shutdown: 120}

backends:
  models:
    # A headless Service: its name has an address for each ready pod.
    url: http://models:8000/v1
    resolve: true
    balance: prefix

keys:
  team-a:
    key: ${TEAM_A_KEY}
    requests_per_minute: 600
    tokens_per_minute: 200000
    max_concurrent: 16
  # For Prometheus: it opens /metrics, and no model.
  metrics:
    key: ${METRICS_KEY}
    models: []
    all_metrics: true
