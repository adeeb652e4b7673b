"""Small JSON documents in memory, as text: that is compact, and no caller can change them."""

DOCUMENT_MAX_BYTES = 256 * 1024
KIND_DOCUMENTS_MAX = 10_000

Name = tuple[str, str]  # kind and key
Edits = dict[Name, str | None]  # None for one that was deleted


class Documents:
    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, str]] = {}  # each in the order of writing

    def get(self, kind: str, key: str) -> str | None:
        return self._kinds.get(kind, {}).get(key)

    def keys(self, kind: str, prefix: str) -> list[str]:
        return sorted(key for key in self._kinds.get(kind, ()) if key.startswith(prefix))

    def everything(self) -> dict[Name, str]:
        return {
            (kind, key): text for kind, texts in self._kinds.items() for key, text in texts.items()
        }

    def set(self, kind: str, key: str, text: str | None) -> Edits:
        """Each kind has its own bound, so that a flood of baselines cannot push out a pause."""
        texts = self._kinds.setdefault(kind, {})
        edits: Edits = {} if texts.pop(key, None) == text else {(kind, key): text}
        if text is not None:
            texts[key] = text
        if len(texts) > KIND_DOCUMENTS_MAX:
            stalest = next(iter(texts))
            del texts[stalest]
            edits[kind, stalest] = None
        return edits
