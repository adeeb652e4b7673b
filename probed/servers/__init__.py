"""Model servers: recognising one, listing the models that it holds, and sending it a probe.

To add a server:

1. Subclass `openai.OpenAI` with a new `kind`, in `others.py` if it is short. That alone probes the
   one model in /v1/models. Override `fetch_survey` if it can say which models are loaded, and
   `progress` if it has counters.
2. In `recognise.py`, add the class to `_ADAPTERS`, and what identifies it to `_OWNERS` or
   `_SIGNATURES`.
3. Add the `kind` to `ServerKind` in `config/settings.py`, and list it in docs/servers.md.
4. For `probed init` to find it, add its program to `MODEL_SERVERS` in `host/programs.py`, and its
   port to `USUAL_PORTS` in `setup/discover/candidates.py`.
5. Give it a fake in tests/support/fake_servers, and add that to `KINDS` in
   tests/unit/servers/test_every_kind.py.
"""
