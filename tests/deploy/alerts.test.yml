rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: only the balancing server that stays uneven, and the observer that would gain
    interval: 1m
    input_series:
      - {series: 'vllm:ultraep_config_info{model_name="uneven",mode="ultraep"}', values: 1x60}
      - {series: 'vllm:ultraep_plans_total{model_name="uneven",layer="0"}', values: 0+10x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="uneven",layer="0",stage="after"}', values: 0+13x60}
      - {series: 'vllm:ultraep_config_info{model_name="even",mode="ultraep"}', values: 1x60}
      - {series: 'vllm:ultraep_plans_total{model_name="even",layer="0"}', values: 0+10x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="even",layer="0",stage="before"}', values: 0+15x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="even",layer="0",stage="after"}', values: 0+10x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="even",layer="0",stage="planned"}', values: 0+10x60}
      - {series: 'vllm:ultraep_config_info{model_name="watched",mode="observe"}', values: 1x60}
      - {series: 'vllm:ultraep_plans_total{model_name="watched",layer="0"}', values: 0+10x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="watched",layer="0",stage="before"}', values: 0+15x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="watched",layer="0",stage="after"}', values: 0+15x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="watched",layer="0",stage="planned"}', values: 0+10x60}
      - {series: 'vllm:ultraep_config_info{model_name="even by EPLB",mode="observe"}', values: 1x60}
      - {series: 'vllm:ultraep_plans_total{model_name="even by EPLB",layer="0"}', values: 0+10x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="even by EPLB",layer="0",stage="before"}', values: 0+15x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="even by EPLB",layer="0",stage="after"}', values: 0+10x60}
      - {series: 'vllm:ultraep_imbalance_ratio_total{model_name="even by EPLB",layer="0",stage="planned"}', values: 0+10x60}
    alert_rule_test:
      - {eval_time: 10m, alertname: UltraEPStillUneven}
      - eval_time: 30m
        alertname: UltraEPStillUneven
        exp_alerts:
          - exp_labels: {severity: warning, model_name: uneven, stage: after}
            exp_annotations:
              summary: Ranks stay uneven after balancing.
              description: See /ultraep. Between domains, use redundant experts or other homes; within them, more slots or larger batches.
      - eval_time: 30m
        alertname: UltraEPWouldPay
        exp_alerts:
          - exp_labels: {severity: info, model_name: watched}
            exp_annotations:
              summary: Balancing would take a tenth or more off the busiest rank.
              description: The server only observes. Restart it with --moe-balancer ultraep.

  - name: only the busy server that plans nothing, and the engine that has gone silent
    interval: 1m
    input_series:
      - {series: 'vllm:ultraep_skipped_batches_total{model_name="small",reason="small"}', values: 0+10x60}
      - {series: 'vllm:ultraep_batches_total{model_name="small"}', values: 0x60}
      - {series: 'vllm:ultraep_snapshot_timestamp_seconds{model_name="small"}', values: 0+60x60}
      - {series: 'vllm:ultraep_skipped_batches_total{model_name="stuck",reason="small"}', values: 5x60}
      - {series: 'vllm:ultraep_batches_total{model_name="stuck"}', values: 5x60}
      - {series: 'vllm:ultraep_snapshot_timestamp_seconds{model_name="stuck"}', values: 0x60}
    alert_rule_test:
      - eval_time: 45m
        alertname: UltraEPNothingPlanned
        exp_alerts:
          - exp_labels: {severity: info, model_name: small}
            exp_annotations:
              summary: The server is busy, but no batch is large enough for a plan.
              description: Only the layout balances these batches, as on a decode-only server. Otherwise raise --max-num-batched-tokens.
      - eval_time: 10m
        alertname: UltraEPCountersStale
        exp_alerts:
          - exp_labels: {severity: critical, model_name: stuck}
            exp_annotations:
              summary: The engine has stopped answering for its counters.
              description: A step is stuck, or a rank has stopped. The server's log names the rank.
