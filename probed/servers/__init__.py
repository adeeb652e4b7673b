"""Model servers: recognising one, looking at what it holds, and asking it something."""

from probed.causes import classify_error
from probed.servers.base import Ask, Model, Progress, Reply, Residence, Server, Survey
from probed.servers.recognise import connect

__all__ = [
    "Ask",
    "Model",
    "Progress",
    "Reply",
    "Residence",
    "Server",
    "Survey",
    "classify_error",
    "connect",
]
