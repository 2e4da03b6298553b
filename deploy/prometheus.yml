global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: nextpick
    authorization:
      credentials_file: /run/secrets/http_token
    dns_sd_configs:
      - { names: [worker, gpu-worker], type: A, port: 8000 }
