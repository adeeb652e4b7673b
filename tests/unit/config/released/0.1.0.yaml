# The configs that probed 0.1.0 (commit c6a4727) showed or wrote, each with the settings that
# it read from them, less those at their defaults. An example without a target was given one,
# and $FOLDER stands for the config's folder.
# Never edit this file; add one for each release.

config.example.yaml:
  text: |
    # probed's config. Only a target's url is required; check yours with `probed validate -c FILE`.
    # Commented keys show their default, or an example where there is none.
    # docs/configuration.md has the details.

    # listen: 127.0.0.1:9741                     # the status page and API
    # state_dir: /var/lib/probed                 # default: systemd's StateDirectory, else XDG's
    # dry_run: false                             # true: decide and report, but restart nothing
    # retention: 30d                             # of incidents and history

    # Any target key, for every target.
    defaults: {}

    targets:
      chat:
        url: http://127.0.0.1:8080
        # A name, llama@{model}.service, a map from model patterns to names, or auto.
        # Without it, probed only watches.
        unit: llama.service

        ## The server
        # server: auto                           # or llamacpp, ollama, vllm, sglang, tgi, llama-swap, lmstudio, openai
        # model: auto                            # whatever is loaded now
        # api_key_env: LLAMA_KEY                 # the variable's name, not the key
        # api_key_file: llama-key                # or a file, or a systemd credential
        # ca_file: ca.pem

        ## What to restart
        # scope: system                          # or user
        # restart_command: [docker, restart, llm] # in place of unit; no shell
        # status_command: [docker, top, llm]     # failing means stopped on purpose

        ## When to restart
        # interval: 30s
        # retry_interval: 5s                     # after a failure
        # timeout: 30s
        # failure_threshold: 3                   # in a row
        # flaky_threshold: 5                     # of the last 20; default: failure_threshold + 2
        # grace: 10m                             # time to load after each start
        # cooldown: 2m                           # doubles while restarts do not help
        # max_restarts: 3                        # per restart_window
        # restart_window: 1h
        # turn_wait: 5m                          # the longest a restart waits for a user's turn
        # busy_limit: 30m                        # the longest that signs of work excuse silence
        # idle_unload: 5m                        # the server's idle timer, if probed cannot see it
        # restart_on: []                         # warnings that also restart, such as [drift]

        ## The probe
        # probe: auto                            # or chat, embeddings
        # prompt: Say hello in one word
        # max_tokens: 32
        # extra_body: {}                         # merged into the request
        # strict: false                          # any run of four of one character is degenerate
        # thresholds: {}                         # the detectors' limits
        # drift_threshold: 0.5                   # distance from the baseline's logprobs
        # slow_factor: 3                         # times below the baseline's speed
        # recall_tokens: 0                       # length of the long-prompt probe; 0 is off
        # json_probe: false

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
    #   when_unreachable: hold                   # or restart
    #   username: probed
    #   password_env: ETCD_PASSWORD
    #   password_file: etcd-password
    #   ca_file: ca.pem
    #   cert_file: client.pem
    #   key_file: client.key
  meant:
    targets:
      chat: {name: chat, url: 'http://127.0.0.1:8080', unit: llama.service}
    state_dir: /var/lib/probed

probed init:
  text: |
    # probed's config, from `probed init`. docs/configuration.md lists every key.
    # After an edit: `probed validate`, then `probed install` again.

    targets:
      # llamacpp "b1" with "smol"
      llama:
        url: http://127.0.0.1:8080
        unit: llama.service

      # ollama "0.9" with no model loaded
      ollama:
        url: http://127.0.0.1:11434
        unit: ollama.service
        scope: user

      # vllm
      vllm@a:
        url: http://127.0.0.1:8000
        unit: vllm@a.service
        # It needs an API key. Until it has one, probed cannot probe it and restarts nothing.
        # api_key_file: /path/to/key

      # lmstudio with no model loaded
      lmstudio:
        url: http://127.0.0.1:1234
        # Watched but never restarted: no service owns it.
        # restart_command: [docker, restart, NAME]

    # defaults:
    #   interval: 30s
    #   grace: 10m      # longer than your slowest model takes to load

    # notify:
    #   - {type: gotify, url: "https://push.example.org", token_env: GOTIFY_TOKEN}
  meant:
    targets:
      llama: {name: llama, url: 'http://127.0.0.1:8080', unit: llama.service}
      ollama: {name: ollama, url: 'http://127.0.0.1:11434', unit: ollama.service, scope: user}
      vllm@a: {name: vllm@a, url: 'http://127.0.0.1:8000', unit: vllm@a.service}
      lmstudio: {name: lmstudio, url: 'http://127.0.0.1:1234'}
    state_dir: /var/lib/probed

probed init, with its suggestions taken:
  text: |
    # probed's config, from `probed init`. docs/configuration.md lists every key.
    # After an edit: `probed validate`, then `probed install` again.

    targets:
      # llamacpp "b1" with "smol"
      llama:
        url: http://127.0.0.1:8080
        unit: llama.service

      # ollama "0.9" with no model loaded
      ollama:
        url: http://127.0.0.1:11434
        unit: ollama.service
        scope: user

      # vllm
      vllm@a:
        url: http://127.0.0.1:8000
        unit: vllm@a.service
        # It needs an API key. Until it has one, probed cannot probe it and restarts nothing.
        api_key_file: /path/to/key

      # lmstudio with no model loaded
      lmstudio:
        url: http://127.0.0.1:1234
        # Watched but never restarted: no service owns it.
        restart_command: [docker, restart, NAME]

    defaults:
      interval: 30s
      grace: 10m      # longer than your slowest model takes to load

    notify:
      - {type: gotify, url: "https://push.example.org", token_env: GOTIFY_TOKEN}
  meant:
    targets:
      llama: {name: llama, url: 'http://127.0.0.1:8080', unit: llama.service}
      ollama: {name: ollama, url: 'http://127.0.0.1:11434', unit: ollama.service, scope: user}
      vllm@a: {name: vllm@a, url: 'http://127.0.0.1:8000', api_key_file: /path/to/key, unit: vllm@a.service}
      lmstudio:
        name: lmstudio
        url: http://127.0.0.1:1234
        restart_command: [docker, restart, NAME]
    state_dir: /var/lib/probed
    notify:
    - {type: gotify, url: 'https://push.example.org', token_env: GOTIFY_TOKEN}

README.md, example 1:
  text: |
    targets:
      chat:
        url: http://127.0.0.1:8080
        unit: llama.service
  meant:
    targets:
      chat: {name: chat, url: 'http://127.0.0.1:8080', unit: llama.service}
    state_dir: /var/lib/probed

docs/alerts.md, example 1:
  text: |
    notify:
      - {type: gotify, url: "https://push.example.org", token_env: GOTIFY_TOKEN}
      - {type: alertmanager, url: "http://127.0.0.1:9093"}
      - {type: heartbeat, url_env: HEARTBEAT_URL}
      - {type: apprise, url_file: slack-url}
    targets: {chat: {url: 8080}}
  meant:
    targets:
      chat: {name: chat, url: 'http://127.0.0.1:8080'}
    state_dir: /var/lib/probed
    notify:
    - {type: gotify, url: 'https://push.example.org', token_env: GOTIFY_TOKEN}
    - {type: alertmanager, url: 'http://127.0.0.1:9093'}
    - {type: heartbeat, url_env: HEARTBEAT_URL}
    - {type: apprise, url_file: $FOLDER/slack-url}

docs/configuration.md, example 1:
  text: |
    targets:
      chat:
        url: http://127.0.0.1:8080
        unit: llama.service
  meant:
    targets:
      chat: {name: chat, url: 'http://127.0.0.1:8080', unit: llama.service}
    state_dir: /var/lib/probed

docs/detectors.md, example 1:
  text: |
    defaults:
      thresholds: {salad: 7, line_run: 6}
    targets: {chat: {url: 8080}}
  meant:
    targets:
      chat:
        name: chat
        url: http://127.0.0.1:8080
        thresholds: {salad: 7, line_run: 6}
    state_dir: /var/lib/probed

docs/etcd.md, example 1:
  text: |
    fleet:
      endpoints: ["https://etcd1.example.org:2379", "https://etcd2.example.org:2379"]
      group: chat
      max_restarting: 1
      when_unreachable: hold
      ca_file: /etc/probed/etcd-ca.pem
      username: probed
      password_file: etcd-password
    targets: {chat: {url: 8080}}
  meant:
    targets:
      chat: {name: chat, url: 'http://127.0.0.1:8080'}
    state_dir: /var/lib/probed
    fleet:
      endpoints: ['https://etcd1.example.org:2379', 'https://etcd2.example.org:2379']
      group: chat
      username: probed
      password_file: $FOLDER/etcd-password
      ca_file: /etc/probed/etcd-ca.pem

docs/fleets.md, example 1:
  text: |
    # probed's config
    listen: 0.0.0.0:9741
    targets:
      chat: {url: "http://127.0.0.1:8080"}
  meant:
    targets:
      chat: {name: chat, url: 'http://127.0.0.1:8080'}
    state_dir: /var/lib/probed
    listen: 0.0.0.0:9741

docs/servers.md, example 1:
  text: |
    defaults:
      extra_body: {options: {num_batch: 1024}}
    targets: {chat: {url: 8080}}
  meant:
    targets:
      chat:
        name: chat
        url: http://127.0.0.1:8080
        extra_body:
          options: {num_batch: 1024}
    state_dir: /var/lib/probed
