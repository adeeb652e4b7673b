"""The page leads with a server's error, and has its line only with the token."""

from playwright.sync_api import expect

from probed.model.server_errors import ErrorKind, ServerError
from probed.model.status import State
from tests.support.page import MARKUP, amend_status, poll


def test_a_row_leads_with_the_servers_error(page, url, backend):
    error = ServerError(ErrorKind.BAD_FLAG, "error: invalid argument: --no-such-flag")
    backend.change("chat", state=State.UNHEALTHY, server_error=error)
    page.goto(url)
    why = page.locator(".target[data-name=chat] .why")
    expect(why.locator("p").first).to_contain_text("rejects a flag; sudo probed status shows")
    expect(why).to_contain_text("Next step: Correct the flag")
    assert "no-such-flag" not in page.content()
    amend_status(page, "chat", server_error={"summary": "it failed", "line": MARKUP})
    poll(page)
    expect(why.locator("p").first).to_contain_text(MARKUP)
