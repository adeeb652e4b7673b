"""Three real daemons, one broken and one down, are understood from any one page."""

import shutil
from contextlib import AsyncExitStack

from playwright.async_api import async_playwright, expect

from tests.support.daemon import probed
from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port
from tests.support.waiting import require


async def test_three_boxes_from_any_one_page(tmp_path):
    program = shutil.which("chromium")
    require(program, "needs chromium")
    expect.set_options(timeout=30_000)
    ports = [free_port() for _ in range(3)]
    async with AsyncExitStack() as stack, AsyncExitStack() as doomed:
        servers, daemons = [], []
        for port, name, owner in zip(
            ports, ("chat", "code", "embed"), (stack, stack, doomed), strict=True
        ):
            (folder := tmp_path / name).mkdir()
            servers.append(await stack.enter_async_context(FakeLlama()))
            target = {name: {"url": servers[-1].url, "interval": 1, "retry_interval": 0.5}}
            top = {"listen": f"0.0.0.0:{port}", "peers": ports}
            daemons.append(await owner.enter_async_context(probed(folder, top, **target)))
            await daemons[-1].reaches("healthy")
        playwright = await stack.enter_async_context(async_playwright())
        page = await (await playwright.chromium.launch(executable_path=program)).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        states, headline = page.locator("#boxes .box-state"), page.locator("#headline")

        await page.goto(daemons[0].url)
        await expect(states).to_contain_text(["healthy"] * 3)
        await expect(headline).to_have_text("Nothing needs attention")
        await doomed.aclose()
        await expect(headline).to_have_text(f"127.0.0.1:{ports[2]} does not answer")
        servers[1].text = "@" * 32
        await daemons[1].reaches("unhealthy")
        await expect(headline).to_have_text("2 other boxes need attention")

        for daemon in daemons[:2]:
            await page.goto(daemon.url)
            await expect(states).to_contain_text(["unhealthy", "no answer", "healthy"])
            await expect(states).to_have_count(3)
            await expect(page.locator(".box-why").first).to_contain_text("nothing to restart")
            assert (await daemon.core.snapshot()).host in await page.title()
            for width in (1200, 360):
                await page.set_viewport_size({"width": width, "height": 740})
                assert await page.evaluate("document.documentElement.scrollWidth") <= width
                await expect(states.last).to_be_in_viewport()
                await page.screenshot(path=tmp_path / f"{daemon.status().name}-{width}.png")
        await page.locator(".box-host a").last.click()
        await expect(page).to_have_url(f"{daemons[0].url}/")
        assert not errors
