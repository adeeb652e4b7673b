"""The page before the real daemon, so that it and the routes cannot drift apart."""

import re
import shutil

from playwright.async_api import async_playwright, expect

from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeLlama
from tests.support.waiting import require


async def test_it_tells_of_a_cure_and_of_a_spent_budget(tmp_path):
    program = shutil.which("chromium")
    require(program, "needs chromium")
    expect.set_options(timeout=30_000)
    async with FakeLlama() as server, Restarter(server.heal) as restarter:
        chat = {"url": server.url, "max_restarts": 2, "grace": 0.1, **restarter.config}
        async with probed(tmp_path, chat=chat) as daemon, async_playwright() as playwright:
            await daemon.reaches("healthy")
            server.text = "@" * 32
            await daemon.reaches("healthy", restarts=1)
            restarter.effect = lambda: None
            server.text = "@" * 32
            await daemon.reaches("gave_up", hold="budget")

            browser = await playwright.chromium.launch(executable_path=program)
            page = await browser.new_page()
            await page.goto(daemon.url)
            await expect(page.locator(".garbage")).to_have_text(re.compile("^@+$"))
            await expect(page.locator(".target .reason")).to_contain_text("one character over")
            await expect(page.locator(".advice code").last).to_contain_text(
                "probed resume chat --refill"
            )
            await expect(page.locator(".record")).to_contain_text("2 × one character over and over")
            await expect(page.locator(".record")).to_contain_text("still down")
            await expect(page.locator(".outage")).to_contain_text(["still down", "cured by probed"])
            await expect(page.locator(".incident").last).to_contain_text("outage of")
            await page.locator(".incident summary").last.click()
            await expect(page.locator(".incident").last).to_contain_text("'@' repeated")
            assert (await page.inner_text(".target")).count("repeated") == 1
            assert not re.search("null|undefined|NaN", await page.text_content("main"))

            server.heal()
            await expect(page.locator("h1")).to_have_text("Nothing needs attention")
            await expect(page.locator("main")).not_to_contain_text("still down")
