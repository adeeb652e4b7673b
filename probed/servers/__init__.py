"""Model servers: recognising one, listing the models that it holds, and sending it a probe.

To add a server:

1. Subclass `openai.OpenAI` with a new `kind`, in `others.py` if it is short. Override
   `fetch_survey` to say which models are loaded, and `progress` if it has counters.
2. In `recognise.py`, add the class to `_ADAPTERS`, and what identifies it to `_OWNERS` or
   `_SIGNATURES`.
3. Allow the `kind` as a value of `server` in `config/settings.py`, and list it in docs/servers.md.
4. Give it a fake in tests/support/fake_servers.
"""
