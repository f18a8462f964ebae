# Prometheus alert rules for Tenure. They cover the scrape jobs with "tenure" in
# their name, and take each job for one cluster. docs/metrics.md has the series.
groups:
  - name: tenure-availability
    rules:
      - alert: TenureTargetDown
        expr: up{job=~".*tenure.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          description: Read its log. Writes go on only while a majority of the voters runs.
      - alert: TenureNoLeader
        expr: etcd_server_has_leader{job=~".*tenure.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no leader."
          description: It serves no writes or linearizable reads. Run `tenure doctor --cluster`.
      - alert: TenureMemberUnreachable
        expr: max by (job, Remote) (etcd_network_active_peers{job=~".*tenure.*"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No other member can reach member {{ $labels.Remote }}."
          description: Start it, mend its network or certificates, or remove it.
      - alert: TenureFrequentLeaderChanges
        expr: max by (job) (increase(etcd_server_leader_changes_seen_total{job=~".*tenure.*"}[15m])) > 4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The leader of {{ $labels.job }} keeps changing."
          description: Unless restarts explain it, look for a slow disk, starved CPU or lost packets.
      - alert: TenureAlarmRaised
        expr: max by (job, alarm_type) (etcd_debugging_server_alarms{job=~".*tenure.*"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has raised {{ $labels.alarm_type }}, and refuses writes."
          description: For NOSPACE, free space or compact, and then disarm the alarm. For CORRUPT, replace the member.
      - alert: TenureLeasesExpireLate
        expr: histogram_quantile(0.99, rate(tenure_lease_expiry_lateness_seconds_bucket{job=~".*tenure.*"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Leases on {{ $labels.instance }} outlive their TTL by over a second."
          description: Lateness follows the time that a commit takes, so look at the disks and the links.
      - alert: TenureRefusesRequests
        expr: sum by (job, instance) (rate(tenure_admission_refused_total{job=~".*tenure.*"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} tells clients that there are too many requests."
          description: Writes arrive faster than the cluster can commit them.
      - alert: TenureCertificateExpires
        expr: tenure_tls_certificate_expiry_timestamp_seconds{job=~".*tenure.*"} - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.side }} certificate of {{ $labels.instance }} has under two weeks left."
          description: Replace the file. The member needs no restart.
      - alert: TenureAuditLinesLost
        expr: increase(tenure_audit_lines_dropped_total{job=~".*tenure.*"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The audit log of {{ $labels.instance }} has lost lines."
          description: Its output is full, broken or too slow.

  - name: tenure-storage
    rules:
      - alert: TenureQuotaNearlyUsed
        expr: etcd_mvcc_db_total_size_in_bytes{job=~".*tenure.*"} / etcd_server_quota_backend_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has used over 80% of its quota."
          description: Writes stop at the quota. Delete keys and compact, or raise --quota-backend-bytes.
      - alert: TenureHistoryDwarfsData
        expr: |
          tenure_history_bytes{job=~".*tenure.*"} >= 32 * 2^20
          and tenure_history_bytes >= 10 * (etcd_mvcc_db_total_size_in_bytes - tenure_history_bytes)
          and tenure_compacts_regularly == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps ten times more history than live data."
          description: It grows until the quota stops writes. Set --auto-compaction-retention.
      - alert: TenureDiskShort
        expr: tenure_disk_shortage{job=~".*tenure.*"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full."
          description: Writes go on only while a majority of the voters has room.
      - alert: TenureSlowDisk
        expr: histogram_quantile(0.99, rate(etcd_disk_wal_fsync_duration_seconds_bucket{job=~".*tenure.*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take over 100 ms."
          description: Give the log a faster disk, or one of its own with --wal-dir.
      - alert: TenureDiskHangs
        expr: tenure_raft_log_sync_age_seconds{job=~".*tenure.*"} > 5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} does not answer."
          description: The member acknowledges nothing until it does.

  - name: tenure-moves
    rules:
      - alert: TenureFollowsLate
        expr: max by (job) (tenure_move_lag_seconds{job=~".*tenure.*"}) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is over a minute behind the cluster that it follows."
          description: If that cluster were lost now, so would its latest writes be. Run `tenure move status`.
      - alert: TenureMoveHasProblems
        expr: max by (job) (tenure_move_problems{job=~".*tenure.*"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The move of {{ $labels.job }} needs attention."
          description: Run `tenure move status`, which lists the problems.

  # These are series of `tenure backup run --listen-metrics`.
  - name: tenure-backups
    rules:
      - alert: TenureBackupIsStale
        expr: min by (job) (tenure_archive_newest_point_age_seconds{job=~".*tenure.*"}) > 300
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The backup of {{ $labels.job }} has nothing from the last five minutes."
          description: If the cluster were lost now, so would the writes since be. Read the runner's log.
      - alert: TenureBackupHasAGap
        expr: increase(tenure_archive_gaps_total{job=~".*tenure.*"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The backup of {{ $labels.job }} has missed some changes."
          description: It goes on from a new snapshot, and `tenure backup list` shows what can be restored. Keep history for longer than the runner may be down.
