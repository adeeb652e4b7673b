"""The table of boxes, before peers that misbehave."""

from playwright.sync_api import expect

from tests.support.boxes import status_of
from tests.support.fake_servers.http import HANG, HttpServer, Response, in_thread
from tests.support.page import MARKUP
from tests.unit.web.fake_backend import healthy


def test_without_peers_there_is_no_table_and_nothing_is_asked(page, url):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    expect(page.locator("#headline")).to_have_text("Nothing needs attention")
    expect(page.locator("#where")).to_have_text("gpu1")
    expect(page.locator("#boxes")).to_be_hidden()
    assert not [each for each in asked if "/peers?" in each]


def test_a_peers_text_stays_text_and_a_hung_one_is_no_all_clear(page, url, backend):
    status = status_of(healthy(MARKUP), host=MARKUP)
    with in_thread(HttpServer({"/a/status": Response(status), "*": HANG})) as peers:
        backend.peers.configure([f"{peers.url}/a", f"{peers.url}/b"])
        backend.peer_count = 2
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(url)
        expect(page.locator("#boxes")).to_contain_text(MARKUP[:40])
        assert page.inner_text("#headline") != "Nothing needs attention"
        assert not page.locator("#boxes :is(img, script)").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.locator("#headline")).to_contain_text("/b does not answer")

        page.route("**/peers?*", lambda route: route.abort())
        expect(page.locator("#headline")).to_have_text("The other boxes could not be asked")
        expect(page.locator("#boxes .box-state").last).to_have_text("was healthy")
