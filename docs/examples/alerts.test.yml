rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a restart of probed is no alert, and its absence is
    interval: 1m
    input_series:
      - {series: 'up{job="probed", instance="a"}', values: 1 0 1 0x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: ProbedDown, exp_alerts: []}
      - eval_time: 6m
        alertname: ProbedDown
        exp_alerts:
          - exp_labels: {severity: critical, job: probed, instance: a}
            exp_annotations: {summary: "probed on a does not answer; nothing watches its models"}

  - name: a lasting problem of probed's own
    interval: 1m
    input_series:
      - {series: 'probed_problems{instance="a"}', values: 0 1x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: ProbedHasProblems, exp_alerts: []}
      - eval_time: 7m
        alertname: ProbedHasProblems
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "probed on a has a problem of its own; see `probed status`"}

  - name: a GPU that is lost
    interval: 1m
    input_series:
      - {series: 'probed_gpu_fault{instance="a", gpu="0000:01:00.0", kind="lost"}', values: _ 1x5}
    alert_rule_test:
      - {eval_time: 0m, alertname: GpuFault, exp_alerts: []}
      - eval_time: 1m
        alertname: GpuFault
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0000:01:00.0", kind: lost}
            exp_annotations: {summary: "A GPU on a has the fault lost; see `probed status`"}

  - name: a proxy that stays down
    interval: 1m
    input_series:
      - {series: 'probed_warning{instance="a", target="chat", warning="proxy_unresponsive"}', values: 1x5}
    alert_rule_test:
      - {eval_time: 0m, alertname: ModelProxyDown, exp_alerts: []}
      - eval_time: 2m
        alertname: ModelProxyDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, target: chat, warning: proxy_unresponsive}
            exp_annotations: {summary: "The proxy of chat on a is not responding"}

  - name: a fault that probed heals wakes nobody
    interval: 1m
    input_series:
      - {series: 'probed_state{instance="a", target="chat", state="unhealthy"}', values: 0 1 0x20}
      - {series: 'probed_state{instance="a", target="chat", state="restarting"}', values: 0 0 1x3 0x15}
    alert_rule_test:
      - {eval_time: 17m, alertname: ModelNotRecovering, exp_alerts: []}

  - name: failing on through restarts
    interval: 1m
    input_series:
      - {series: 'probed_state{instance="a", target="chat", state="unhealthy"}', values: 1x4 0x4 1x10}
      - {series: 'probed_state{instance="a", target="chat", state="restarting"}', values: 0x4 1x4 0x10}
    alert_rule_test:
      - eval_time: 16m
        alertname: ModelNotRecovering
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, target: chat}
            exp_annotations: {summary: "chat on a has been failing for 15 minutes"}

  - name: giving up
    interval: 1m
    input_series:
      - {series: 'probed_state{instance="a", target="chat", state="gave_up"}', values: 0 0 1}
    alert_rule_test:
      - {eval_time: 1m, alertname: ModelGivenUp, exp_alerts: []}
      - eval_time: 2m
        alertname: ModelGivenUp
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, target: chat, state: gave_up}
            exp_annotations: {summary: "Restarts did not cure chat on a"}

  - name: one replica down, then both; a lone stopped target is no pool
    interval: 1m
    input_series:
      - {series: 'probed_takes_traffic{instance="a", target="chat"}', values: 0x10}
      - {series: 'probed_takes_traffic{instance="b", target="chat"}', values: 1x4 0x5}
      - {series: 'probed_takes_traffic{instance="a", target="lone"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: ModelDownEverywhere, exp_alerts: []}
      - eval_time: 8m
        alertname: ModelDownEverywhere
        exp_alerts:
          - exp_labels: {severity: critical, target: chat}
            exp_annotations: {summary: "No replica of chat can take traffic"}

  - name: a long hold
    interval: 1m
    input_series:
      - {series: 'probed_hold{instance="a", target="chat", hold="denied"}', values: 1x12}
    alert_rule_test:
      - {eval_time: 5m, alertname: ModelRestartHeld, exp_alerts: []}
      - eval_time: 11m
        alertname: ModelRestartHeld
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: chat, hold: denied}
            exp_annotations: {summary: "The restart of chat on a is held: denied"}

  - name: a fourth restart in six hours
    interval: 1m
    input_series:
      - {series: 'probed_restarts_total{instance="a", target="chat", method="restart"}', values: 0x59 1x59 2x59 3x59 4x59}
    alert_rule_test:
      - {eval_time: 230m, alertname: ModelRestartsOften, exp_alerts: []}
      - eval_time: 250m
        alertname: ModelRestartsOften
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: chat}
            exp_annotations: {summary: "chat on a keeps breaking; see `probed incidents`"}

  - name: a mistake in the config
    interval: 1m
    input_series:
      - {series: 'probed_state{instance="a", target="chat", state="misconfigured"}', values: 0 1x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: ModelMisconfigured, exp_alerts: []}
      - eval_time: 7m
        alertname: ModelMisconfigured
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: chat, state: misconfigured}
            exp_annotations: {summary: "probed on a cannot judge chat; run `probed doctor`"}

  - name: a lasting warning
    interval: 1m
    input_series:
      - {series: 'probed_warning{instance="a", target="chat", warning="drift"}', values: 1x12}
    alert_rule_test:
      - {eval_time: 5m, alertname: ModelWarning, exp_alerts: []}
      - eval_time: 11m
        alertname: ModelWarning
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: chat, warning: drift}
            exp_annotations: {summary: "chat on a has the warning drift"}

  - name: an old verdict matters only where the target is awake
    interval: 1m
    input_series:
      - {series: 'probed_last_probe_age_seconds{instance="a", target="chat"}', values: 4000+60x10}
      - {series: 'probed_state{instance="a", target="chat", state="asleep"}', values: 0x10}
      - {series: 'probed_state{instance="a", target="chat", state="busy"}', values: 0x10}
      - {series: 'probed_last_probe_age_seconds{instance="b", target="chat"}', values: 4000+60x10}
      - {series: 'probed_state{instance="b", target="chat", state="asleep"}', values: 1x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: ModelNotProbed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: chat}
            exp_annotations: {summary: "chat on a has had no verdict for an hour"}

  - name: a healthy idle model is not probed, and a suspect one should be
    interval: 1m
    input_series:
      - {series: 'probed_last_probe_age_seconds{instance="a", target="idle"}', values: 0+60x180}
      - {series: 'probed_state{instance="a", target="idle", state="healthy"}', values: 1x180}
      - {series: 'probed_state{instance="a", target="idle", state="suspect"}', values: 0x180}
      - {series: 'probed_last_probe_age_seconds{instance="a", target="chat"}', values: 0+60x180}
      - {series: 'probed_state{instance="a", target="chat", state="healthy"}', values: 0x180}
      - {series: 'probed_state{instance="a", target="chat", state="suspect"}', values: 1x180}
    alert_rule_test:
      - {eval_time: 60m, alertname: ModelNotProbed, exp_alerts: []}
      - eval_time: 180m
        alertname: ModelNotProbed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: chat}
            exp_annotations: {summary: "chat on a has had no verdict for an hour"}

  - name: only an unexplained stop wakes anybody
    interval: 1m
    input_series:
      - {series: 'probed_ok{instance="a", target="chat"}', values: 0x5}
      - {series: 'probed_state{instance="a", target="chat", state="stopped"}', values: 1x5}
      - {series: 'probed_ok{instance="b", target="chat"}', values: 1x5}
      - {series: 'probed_state{instance="b", target="chat", state="stopped"}', values: 1x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: ModelStopped
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, target: chat}
            exp_annotations: {summary: "chat on a has stopped, and nobody asked for that"}
