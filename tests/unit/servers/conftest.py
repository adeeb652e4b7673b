import pytest

from probed.config import Target
from probed.servers.recognise import connect
from probed.transport import Transport


@pytest.fixture
async def reach():
    """`await reach(fake, **settings)` gives the adapter for a fake server."""
    async with Transport() as transport:

        async def reach(fake, *, timeout_s=30, **settings):
            target = Target(**{"name": "chat", "url": fake.url, **settings})
            return await connect(target, transport, timeout_s)

        yield reach
