"""Tells one receiver from another, and whether it has changed, without storing a secret."""

import hashlib
import secrets
from functools import lru_cache

from probed.config import Receiver, SecretError, read_secret

HASH_ROUNDS = 20_000  # a URL can hold a person's password, so guessing it must be slow
HASHES_KEPT = 256


def receiver_id(receiver: Receiver) -> str:
    """A hash of where the config sends alerts. Stored queues depend on it: never change it."""
    destination = (receiver.type, receiver.url, receiver.url_env, receiver.url_file)
    token = (receiver.token_env, receiver.token_file)
    return hashlib.sha256(repr(destination + token).encode()).hexdigest()[:16]


def fingerprint(receiver: Receiver, earlier: str) -> str:
    """A salted hash of what can change while the id stays. `earlier` is the last one, or ""."""
    try:
        url = read_secret(receiver.url_env, receiver.url_file)
        token = read_secret(receiver.token_env, receiver.token_file)
    except SecretError:
        return earlier  # nothing can be sent now, and the secret may come back as it was
    salt = earlier.partition(":")[0] or secrets.token_hex(8)
    return _salted(ascii((url, token, receiver.token_in, receiver.degenerate_reports)), salt)


@lru_cache(maxsize=HASHES_KEPT)
def _salted(text: str, salt: str) -> str:
    hashed = hashlib.pbkdf2_hmac("sha256", text.encode(), salt.encode(), HASH_ROUNDS, dklen=8)
    return f"{salt}:{hashed.hex()}"
