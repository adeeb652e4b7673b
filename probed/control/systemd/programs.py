"""What a command line runs: a known model server, or systemd's own proxy."""

import re

MODEL_SERVERS = re.compile(
    r"(?i)llama[-_]?(server|swap|file|cpp)|.*\.llamafile|ollama|vllm|sglang|text-generation"
    r"|lm-?studio|llmster|koboldcpp|local-?ai|aphrodite|tabbyapi|lemond|lemonade|lmdeploy"
    r"|transformers$|text-embeddings|infinity_emb"
)
_EXIT_IDLE_TIME = re.compile(r"systemd-socket-proxyd\s(?:.*\s)?--exit-idle-time[= ](\S+)")


def names(line: str) -> list[str]:
    """The program's name and, for an interpreter, its script's or module's."""
    words = [word.rpartition("/")[2] for word in line.split() if not word.startswith("-")]
    return (
        words[:2] if words and words[0].startswith(("python", "node", "ape", ".ape")) else words[:1]
    )


def is_model_server(line: str) -> bool:
    return any(map(MODEL_SERVERS.match, names(line)))


def exits_when_idle(line: str) -> bool:
    found = _EXIT_IDLE_TIME.search(line)
    return found is not None and found[1] != "infinity"
