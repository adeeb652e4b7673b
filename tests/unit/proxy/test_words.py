"""The proxy's errors are read by users of the model, and by the client library."""

import pytest

from probed.model.causes import Cause
from probed.model.units import Hold
from probed.proxy.errors import TRY_AGAIN, Refusal
from probed.recovery.admission import _broken
from probed.recovery.state import Held
from probed.reply.errors import classify_error


@pytest.mark.parametrize(
    ("status", "final", "advised"), [(503, False, True), (503, True, False), (400, False, False)]
)
def test_a_retry_is_advised_only_where_it_can_help(status, final, advised):
    assert str(Refusal(status, "it failed", final=final)).endswith(TRY_AGAIN) == advised


def test_a_refusal_names_no_cause_hold_or_unit_and_reads_as_a_server_error():
    for cause in Cause:
        for held in (None, *(Held(hold, "llama.service", 100) for hold in Hold)):
            why = _broken(cause, held, 0).why
            assert not any(word in why for word in ("probe", "held", "llama", "(", "_"))
            assert classify_error(str(Refusal(503, why)), 503) is Cause.SERVER_ERROR
