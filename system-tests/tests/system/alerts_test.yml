# For `promtool test rules`. One host has every trouble, and the other only what looks like it.
rule_files: [../../../packaging/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="rds", instance="bad"}', values: 0x20 }
      - { series: 'up{job="rds", instance="good"}', values: 1x20 }
      - { series: 'rds_peer_up{instance="bad"}', values: 0x20 }
      - { series: 'rds_peer_queued_bytes{instance="bad"}', values: 9x20 }
      - { series: 'rds_peer_up{instance="good"}', values: 0x20 }
      - { series: 'rds_peer_queued_bytes{instance="good"}', values: 0x20 }
      - { series: 'rds_datagrams_failed_after_close_total{instance="bad"}', values: 0+1x20 }
      - { series: 'rds_datagrams_failed_after_close_total{instance="good"}', values: 7x20 }
      - { series: 'rds_congested_port_unread_bytes{instance="bad"}', values: 9x20 }
      - { series: 'rds_congested_port_unread_bytes{instance="good"}', values: _x18 9 9 9 }
      - { series: 'rds_store_used_bytes{instance="bad"}', values: 45x20 }
      - { series: 'rds_store_capacity_bytes{instance="bad"}', values: 100x20 }
      - { series: 'rds_store_used_bytes{instance="good"}', values: 30x20 }
      - { series: 'rds_store_capacity_bytes{instance="good"}', values: 100x20 }
      - { series: 'rds_missing_seeds{instance="bad"}', values: 1x20 }
      - { series: 'rds_missing_seeds{instance="good"}', values: 0x20 }
      - { series: 'rds_has_master{instance="bad"}', values: 0x20 }
      - { series: 'rds_has_master{instance="good"}', values: 1x20 }
      - { series: 'rds_retransmissions_total{instance="bad"}', values: 0+6000x20 }
      - { series: 'rds_packets_sent_total{instance="bad"}', values: 0+60000x20 }
      - { series: 'rds_retransmissions_total{instance="good"}', values: 0+6x20 }
      - { series: 'rds_packets_sent_total{instance="good"}', values: 0+60x20 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{instance="bad"}', value: 8 }
