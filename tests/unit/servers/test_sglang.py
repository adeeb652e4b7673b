"""SGLang's counters."""

import pytest

from tests.support.fake_servers import FakeSglang, Response
from tests.unit.servers.test_every_kind import only_model

pytestmark = pytest.mark.virtual_time


def page(outputs, prefilled, decoded, running=1):
    return Response(
        f'sglang:realtime_tokens_total{{mode="prefill_compute"}} {prefilled}\n'
        f'sglang:realtime_tokens_total{{mode="decode"}} {decoded}\n'
        f"sglang:time_to_first_token_seconds_count {outputs}\n"
        f"sglang:num_running_reqs {running}\n"
    )


async def readings(reach, path, *answers, metrics=True):
    async with FakeSglang(metrics=metrics) as fake:
        fake.routes["/v1/models"] = Response(
            {"data": [{"id": "smol", "owned_by": "sglang", "max_model_len": 100_000}]}
        )
        server = await reach(fake)
        model, found = await only_model(server), []
        for fake.routes[path] in answers:
            found.append(await server.progress(model, 30))
        return found


@pytest.mark.parametrize(
    ("later", "counts"),
    [
        (page(1, 100_000, 0), True),  # a lone long prompt
        (page(1, 0, 3000, running=64), True),  # unstreamed replies that are yet to report
        (page(2, 0, 100_000), True),
        (page(1, 0, 3000), False),
        (page(1, 1_000_000, 0), False),  # embeddings have no decoding
    ],
)
async def test_the_schedulers_work_counts_while_replies_can_be_coming_out(reach, later, counts):
    _, then, after = await readings(reach, "/metrics", page(1, 0, 0), later, page(3, 0, 200_000))
    assert (bool(then.counters), bool(after.counters)) == (counts, True)


async def test_priority_series_count_once(reach):
    text = 'sglang:realtime_tokens_total{priority="",mode="decode"} 5\n'
    for priority, requests in (("", 3), ("1", 1), ("2", 2)):
        text += f'sglang:num_running_reqs{{priority="{priority}"}} {requests}\n'
        text += f'sglang:num_queue_reqs{{priority="{priority}"}} {2 * requests}\n'
    text += 'sglang:time_to_first_token_seconds_count{priority="1"} 4\n'  # these have no total
    [progress] = await readings(reach, "/metrics", Response(text))
    assert (progress.running, progress.waiting, sum(progress.counters.values())) == (3, 6, 9)


async def test_loads_are_read_for_each_rank(reach):
    first = {"dp_rank": 0, "num_running_reqs": 2, "total_prefill_uncached_tokens": 70}
    second = first | {"dp_rank": 1, "num_waiting_reqs": 4, "decode_moments": [15.0, 30.0]}
    answer = Response({"loads": [first | {"decode_moments": None}, second]})
    [progress] = await readings(reach, "/v1/loads", answer, metrics=False)
    assert (progress.running, progress.waiting, progress.before_output) == (4, 4, True)
    assert [rank.counters["decode_steps"] for rank in progress.engines.values()] == [0, 15]
    assert progress.counters["prefill_tokens"] == 140


@pytest.mark.parametrize("body", [{"loads": [{"num_running_reqs": 1}]}, {"loads": []}, [1], "{]"])
async def test_loads_without_totals_prove_nothing(reach, body):
    assert await readings(reach, "/v1/loads", Response(body), metrics=False) == [None]
