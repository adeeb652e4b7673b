# Prometheus alert rules for probed. Test them with: promtool test rules alerts.test.yml
#
# probed heals most faults by itself, so `critical` is kept for those that it will not.
groups:
  - name: probed
    rules:
      - alert: ProbedDown
        expr: up{job="probed"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "probed on {{ $labels.instance }} does not answer; nothing watches its models"

      - alert: ProbedHasProblems
        expr: probed_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "probed on {{ $labels.instance }} has a problem of its own; see `probed status`"

      - alert: GpuFault
        # It fires even while every model still answers, and for a GPU that none of them uses.
        expr: probed_gpu_fault == 1
        labels: {severity: critical}
        annotations:
          summary: "A GPU on {{ $labels.instance }} has the fault {{ $labels.kind }}; see `probed status`"

      - alert: ModelNotRecovering
        # Summed, so that passing between the two states does not reset the timer.
        expr: sum without (state) (probed_state{state=~"unhealthy|restarting"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} has been failing for 15 minutes"

      - alert: ModelGivenUp
        expr: probed_state{state="gave_up"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Restarts did not cure {{ $labels.target }} on {{ $labels.instance }}"

      - alert: ModelStopped
        expr: probed_ok == 0 and ignoring (state) probed_state{state="stopped"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} has stopped, and nobody asked for that"

      - alert: ModelProxyDown
        expr: probed_warning{warning="proxy_unresponsive"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The proxy of {{ $labels.target }} on {{ $labels.instance }} is not responding"

      - alert: ModelDownEverywhere
        # For replicas, which have the same target name on each box.
        expr: max by (job, target) (probed_takes_traffic) == 0 and count by (job, target) (probed_takes_traffic) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.target }} can take traffic"

      - alert: ModelRestartHeld
        expr: probed_hold == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The restart of {{ $labels.target }} on {{ $labels.instance }} is held: {{ $labels.hold }}"

      - alert: ModelRestartsOften
        expr: sum without (method) (increase(probed_restarts_total[6h])) > 3.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} keeps breaking; see `probed incidents`"

      - alert: ModelMisconfigured
        expr: probed_state{state="misconfigured"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "probed on {{ $labels.instance }} cannot judge {{ $labels.target }}; run `probed doctor`"

      - alert: ModelWarning
        expr: probed_warning == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} has the warning {{ $labels.warning }}"

      - alert: ModelNotProbed
        # Keep this above the longest `interval`. The states left out are not probed by design:
        # an idle model stays `healthy` while probed leaves it to its idle unload.
        expr: >
          probed_last_probe_age_seconds > 3600
          unless ignoring (state) probed_state{state=~"healthy|asleep|busy|stopped"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} has had no verdict for an hour"
