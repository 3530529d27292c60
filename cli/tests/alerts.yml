# For `promtool test rules`. Host a is healthy, and each of the others has a fault.
rule_files:
  - ../../docs/alerts.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'multirail_stalled_connections{instance="a"}', values: 0x8 1 0 }
      - { series: 'multirail_stalled_connections{instance="b"}', values: 1x10 }
      - { series: 'multirail_report_age_seconds{instance="a",pid="1"}', values: 1x10 }
      - { series: 'multirail_report_age_seconds{instance="b",pid="2"}', values: 0+60x10 }
      - { series: 'multirail_rail_up{instance="a",nic="eth1"}', values: 1x9 0 }
      - { series: 'multirail_rail_up{instance="b",nic="eth1"}', values: 0x10 }
      - { series: 'multirail_path_down{instance="b",pid="2",peer="d"}', values: 1x10 }
      - { series: 'multirail_path_down{instance="c",pid="3",peer="d"}', values: 1x10 }
      - { series: 'multirail_path_down{instance="d",pid="4",peer="b"}', values: 1x10 }
      - { series: 'multirail_path_down{instance="d",pid="5",peer="b"}', values: 1x10 }
      # One outage counts once for each peer.
      - { series: 'multirail_peers{instance="a",pid="1",device="0"}', values: 60x10 }
      - { series: 'multirail_rail_failovers_total{instance="a",pid="1",device="0",nic="eth1"}', values: 0x5 60x4 }
      - { series: 'multirail_peers{instance="b",pid="2",device="0"}', values: 2x10 }
      - { series: 'multirail_rail_failovers_total{instance="b",pid="2",device="0",nic="eth1"}', values: 0+2x10 }
    alert_rule_test:
      - alertname: MultirailConnectionStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: b, severity: critical }
            exp_annotations: { summary: A job on b is stalled. Its log says whose move it is. }
      - alertname: MultirailProcessStopped
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: b, pid: "2", severity: critical }
            exp_annotations: { summary: Process 2 on b is stopped or stuck. }
      - alertname: MultirailRailDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: b, nic: eth1, severity: warning }
            exp_annotations: { summary: eth1 on b is out of use for some peers. }
      - alertname: MultirailHostBlamed
        eval_time: 10m
        exp_alerts:
          - exp_labels: { peer: d, severity: warning }
            exp_annotations: { summary: 2 hosts have a rail down to d. }
      - alertname: MultirailRailFlapping
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: b, nic: eth1, severity: warning }
            exp_annotations: { summary: eth1 on b keeps going out of use. }
