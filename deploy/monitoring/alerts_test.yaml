# Run with: promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
tests:
  - name: only history that nothing compacts is reported
    interval: 1m
    input_series:
      - {series: 'tenure_history_bytes{job="tenure",instance="kept"}', values: 50000000+0x40}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="tenure",instance="kept"}', values: 50500000+0x40}
      - {series: 'tenure_compacts_regularly{job="tenure",instance="kept"}', values: 0+0x40}
      - {series: 'tenure_history_bytes{job="tenure",instance="compacted"}', values: 50000000+0x40}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="tenure",instance="compacted"}', values: 50500000+0x40}
      - {series: 'tenure_compacts_regularly{job="tenure",instance="compacted"}', values: 1+0x40}
      - {series: 'tenure_history_bytes{job="tenure",instance="large"}', values: 50000000+0x40}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="tenure",instance="large"}', values: 90000000+0x40}
      - {series: 'tenure_compacts_regularly{job="tenure",instance="large"}', values: 0+0x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="TenureHistoryDwarfsData",instance="kept"}', value: 1}

  - name: a member is unreachable only if every other has lost it
    interval: 1m
    input_series:
      - {series: 'etcd_network_active_peers{job="tenure",Local="a",Remote="b"}', values: 0+0x10}
      - {series: 'etcd_network_active_peers{job="tenure",Local="c",Remote="b"}', values: 1+0x10}
      - {series: 'etcd_network_active_peers{job="tenure",Local="a",Remote="d"}', values: 0+0x10}
      - {series: 'etcd_network_active_peers{job="tenure",Local="c",Remote="d"}', values: 0+0x10}
    promql_expr_test:
      - expr: count by (alertname, Remote) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="TenureMemberUnreachable",Remote="d"}', value: 1}

  - name: a backup is stale only if no runner has a recent point
    interval: 1m
    input_series:
      - {series: 'tenure_archive_newest_point_age_seconds{job="tenure/well",instance="writer"}', values: 1+0x30}
      - {series: 'tenure_archive_newest_point_age_seconds{job="tenure/well",instance="standby"}', values: 600+60x30}
      - {series: 'tenure_archive_newest_point_age_seconds{job="tenure/stuck",instance="writer"}', values: 0+60x30}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="TenureBackupIsStale",job="tenure/stuck"}', value: 1}
