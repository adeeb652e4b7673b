"""Which sizes of request a model is known to have passed, and so may fail."""

from collections.abc import Mapping
from enum import StrEnum

from probed.probe.followups.trials import TOOL_CALL, Depth, Flaw, Trial

Passes = Mapping[str, int]  # for each proof and trial's key, the passes in a row

PASSES = 3  # needed before a wrong answer or a loop counts; other garbage needs one
PASSES_MAX = 64  # keys that are remembered


class Proof(StrEnum):
    """What showed that a size works. Each value is a prefix of keys in the store."""

    RIGHT = ""  # a deep probe got the right answer
    SOUND = "sound:"  # the default long prompt got a sound reply, right or not
    USERS = "users:"  # a user did


def counts(passes: Passes, proof: Proof, depth: Depth) -> dict[int, int]:
    """The passes at each size."""
    prefix = f"{proof}{depth}:"
    return {int(k.removeprefix(prefix)): n for k, n in passes.items() if k.startswith(prefix)}


def prior_passes(passes: Passes, proof: Proof, trial: Trial) -> int:
    """How often the model has passed this size or a larger one."""
    found = [n for size, n in counts(passes, proof, trial.depth).items() if size >= trial.size]
    return sum(found) if proof is Proof.USERS else max(found, default=0)


def used_to_pass(passes: Passes, trial: Trial, flaw: Flaw, *, users_saw_it: bool) -> bool:
    """Whether this flaw is a failed probe. A crash never is: a retry would cause another.

    Users' sound replies were to other prompts, so they count only once a user has got garbage too.
    """
    if flaw in {Flaw.CRASH, Flaw.HANG, Flaw.ONCE}:
        return False
    if trial == TOOL_CALL and flaw in {Flaw.WRONG, Flaw.ERROR}:
        return False  # a template or a flag is the likely cause, and no restart changes those
    proofs = [Proof.RIGHT]
    if flaw in {Flaw.GARBAGE, Flaw.LOOP}:
        proofs += [Proof.SOUND, Proof.USERS] if users_saw_it else [Proof.SOUND]
    needed = PASSES if flaw in {Flaw.WRONG, Flaw.LOOP} else 1
    return any(prior_passes(passes, proof, trial) >= needed for proof in proofs)


def largest_passed_below(passes: Passes, trial: Trial) -> Trial | None:
    sizes = [size for proof in Proof for size in counts(passes, proof, trial.depth)]
    size = max((each for each in sizes if each < trial.size), default=0)
    return Trial(trial.depth, size) if size else None


def with_pass(passes: Passes, proof: Proof, trial: Trial) -> Passes:
    key = proof + trial.key
    added = {**passes, key: min(passes.get(key, 0) + 1, PASSES)}
    return dict(list(added.items())[-PASSES_MAX:])


def with_users_pass(passes: Passes, trial: Trial) -> Passes:
    """Only the largest sizes are kept, since users choose them."""
    if prior_passes(passes, Proof.USERS, trial) >= PASSES:
        return passes
    passes = with_pass(passes, Proof.USERS, trial)
    smaller = sorted(counts(passes, Proof.USERS, trial.depth))[:-PASSES]
    return without(passes, Proof.USERS, *(Trial(trial.depth, size) for size in smaller))


def without_users_passes(passes: Passes, trial: Trial) -> Passes:
    """Less those at this size or a larger one."""
    sizes = (size for size in counts(passes, Proof.USERS, trial.depth) if size >= trial.size)
    return without(passes, Proof.USERS, *(Trial(trial.depth, size) for size in sizes))


def without(passes: Passes, proof: Proof, *trials: Trial) -> Passes:
    keys = {proof + trial.key for trial in trials}
    return {key: count for key, count in passes.items() if key not in keys}
