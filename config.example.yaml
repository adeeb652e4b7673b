# probed's config. Only a target's url is required; check yours with `probed validate -c FILE`.
# Commented keys show their default, or an example where there is none.
# docs/configuration.md has the details.

# listen: 127.0.0.1:9741                     # the status page and API
# state_dir: /var/lib/probed                 # default: systemd's StateDirectory, else XDG's
# dry_run: false                             # true: decide and report, but restart nothing
# retention: 30d                             # of incidents and history
# peers: [gpu1, gpu2:9741]                   # other probeds, for `probed status --all` and the page

# Any target key, for every target.
defaults: {}

targets:
  chat:
    url: http://127.0.0.1:8080
    # A name, llama@{model}.service, a map from model patterns to names, or auto.
    # Without it, probed only watches.
    unit: llama.service

    ## The server
    # server: auto                           # or a kind from docs/servers.md, such as llamacpp, ollama, vllm, openai
    # model: auto                            # whatever is loaded now
    # skip_models: []                        # never probed, such as ["whisper*"]
    # api_key_env: LLAMA_KEY                 # the variable's name, not the key
    # api_key_file: llama-key                # or a file, or a systemd credential
    # ca_file: ca.pem

    ## What to restart
    # scope: system                          # or user
    # container: llm                         # a Docker or Podman container, with or without unit
    # container_socket: /run/docker.sock     # access to it equals root
    # restart_command: [sv, restart, llm]    # in place of unit and container; no shell
    # status_command: [test, -e, /run/llm.on] # failing means stopped on purpose
    # escalate_unit: gpu-reset.service       # started once, when restarts do not help

    ## When to restart
    # interval: 30s
    # retry_interval: 5s                     # after a failure
    # timeout: 30s
    # failure_threshold: 3                   # in a row
    # flaky_threshold: 5                     # of the last 20; default: failure_threshold + 2
    # grace: 10m                             # time to load after each start
    # cooldown: 2m                           # after a cure that did not hold; then it doubles
    # max_restarts: 3                        # per restart_window, of those whose cure did not hold
    # restart_window: 1h
    # turn_wait: 5m                          # the longest a restart waits for a user's turn
    # busy_limit: 30m                        # the longest that signs of work excuse silence
    # max_verdict_age: 5m                    # the longest that a used Ollama model goes unprobed
    # idle_unload: 5m                        # the server's idle timer, if probed cannot see it
    # restart_on: []                         # warnings that also restart, such as [drift, memory]

    ## The probe
    # probe: auto                            # or chat, embeddings, rerank
    # prompt: Say hello in one word
    # max_tokens: 32
    # extra_body: {}                         # merged into the request
    # strict: false                          # any run of four of one character is degenerate
    # thresholds: {}                         # the detectors' limits
    # drift_threshold: 0.5                   # distance from the baseline's logprobs
    # slow_factor: 3                         # times below the baseline's speed
    # json_probe: false
    # tool_probe: true                       # unset: on once the proxy has seen a sound tool call

    ## Deep probes; 0 is off
    # deep_interval: 1h
    # recall_tokens: 2048                    # the length of a long prompt; unset: a modest one
    # long_reply_tokens: 0
    # parallel_probes: 0                     # questions at once

    ## What you expect
    # keep_loaded: false                     # load `model` whenever it is gone
    # require_gpu: false
    # min_tokens_per_s: 0

    ## The proxy
    # proxy: 127.0.0.1:8000                  # applications talk to this; see docs/proxy.md
    # proxy_wait: 2m                         # the longest a request waits for a cure
    # fallback: http://box2:8080             # a spare server; users' requests and keys go there
    # end_loops: false                       # true: also end replies that loop on a phrase

    ## Reported traffic
    # profile: prose                         # or code
    # keep_report_text: false
    # spike_window: 200                      # reports
    # spike_min_reports: 50
    # spike_share: 0.15
    # spike_cooldown: 10m

## Alerts
# notify:
#   - type: gotify                           # or webhook, alertmanager, heartbeat, apprise
#     url: https://push.example.org
#     url_env: ALERT_URL                     # in place of url, where it is a secret
#     url_file: alert-url
#     token_env: GOTIFY_TOKEN
#     token_file: gotify-token
#     token_in: header                       # or query
#     degenerate_reports: false
#     interval: 1m

## At most max_restarting machines of a group restart at once
# fleet:
#   endpoints: [http://127.0.0.1:2379]       # etcd
#   group: chat
#   max_restarting: 1
#   lease_ttl: 30s
#   when_unreachable: auto                   # or hold, restart
#   username: probed
#   password_env: ETCD_PASSWORD
#   password_file: etcd-password
#   ca_file: ca.pem
#   cert_file: client.pem
#   key_file: client.key
