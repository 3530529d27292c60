# Prometheus alerts on what `multirail metrics` prints. Add this file to `rule_files`.
groups:
  - name: multirail
    rules:
      - alert: MultirailConnectionStalled
        expr: sum by (instance) (multirail_stalled_connections) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "A job on {{ $labels.instance }} is stalled. Its log says whose move it is."

      - alert: MultirailProcessStopped
        expr: max by (instance, pid) (multirail_report_age_seconds) > 30
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Process {{ $labels.pid }} on {{ $labels.instance }} is stopped or stuck."

      - alert: MultirailRailDown
        expr: min by (instance, nic) (multirail_rail_up) == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.nic }} on {{ $labels.instance }} is out of use for some peers."

      # One host with a dead NIC makes the alert above fire on all of its peers. This one names it.
      - alert: MultirailHostBlamed
        expr: count by (peer) (count by (peer, instance) (multirail_path_down)) >= 2
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} hosts have a rail down to {{ $labels.peer }}."

      - alert: MultirailRailFlapping
        expr: max by (instance, nic) (increase(multirail_rail_failovers_total[30m]) / on (instance, pid, device) group_left clamp_min(multirail_peers, 1)) > 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.nic }} on {{ $labels.instance }} keeps going out of use."
