# Alert rules for daemons that Prometheus scrapes as the job "rds".
groups:
  - name: rds
    rules:
      - alert: RdsDaemonDown
        expr: up{job="rds"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "rdsd on {{ $labels.instance }} does not answer"
          description: "Its applications wait. See `systemctl status rds` there."

      - alert: RdsPeerUnreachable
        expr: rds_peer_up == 0 and rds_peer_queued_bytes > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Datagrams from {{ $labels.instance }} wait for {{ $labels.peer }}"
          description: "Run `rds-cli doctor {{ $labels.peer }}` on the sending host."

      - alert: RdsDatagramsLostUnreported
        expr: increase(rds_datagrams_failed_after_close_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Datagrams from {{ $labels.instance }} failed after their socket had closed"
          description: "No application was told. The log names the port; its program should flush before it closes."

      - alert: RdsPortCongested
        expr: rds_congested_port_unread_bytes > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Port {{ $labels.port }} on {{ $labels.instance }} holds its senders back"
          description: "Its reader is slow or stuck. `rds-cli doctor` there names the process."

      # Bulk senders stop at a half.
      - alert: RdsStoreFilling
        expr: rds_store_used_bytes / rds_store_capacity_bytes > 0.4
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The store on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: "`rds-cli top` shows which peers and ports the datagrams wait for."

      - alert: RdsNoMaster
        expr: rds_has_master == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no master"
          description: "Services and groups cannot be found from there. `rds-cli doctor` says why."

      - alert: RdsSeedMissing
        expr: rds_missing_seeds > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A host that {{ $labels.instance }} is to join is not in its cluster"
          description: "It is down, or the cluster is split. `rds-cli doctor` there says which."

      - alert: RdsPacketLoss
        expr: >
          rate(rds_retransmissions_total[5m]) / rate(rds_packets_sent_total[5m]) > 0.05
          and rate(rds_packets_sent_total[5m]) > 100
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} sends {{ $value | humanizePercentage }} of its packets again"
          description: "`rds-cli top` shows to which peers."
