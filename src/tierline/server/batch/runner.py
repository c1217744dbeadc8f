"""Answers a batch file's requests as the server would, without a socket."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tierline.config.resolve import Configuration
from tierline.errors import EngineError
from tierline.progress import progress_bar
from tierline.runtime import Model, Runtime
from tierline.server.batch.files import Results, Row, open_results, read_requests
from tierline.server.endpoints import ENDPOINTS
from tierline.server.errors import ApiError
from tierline.server.options import ServerOptions
from tierline.server.reply import Reply
from tierline.server.running import RunningRequest
from tierline.server.schemas import Json
from tierline.server.service import Caller, Service

logger = logging.getLogger(__name__)

_WAITING = 8  # requests beyond a full batch, so that the engine never waits for the next


async def _answer(service: Service, row: Row) -> Json:
    reply = ENDPOINTS[row.url].prepare(Caller(service, 0), row.body)
    reply = await reply if isinstance(reply, asyncio.Future) else reply
    assert isinstance(reply, Reply)
    running = RunningRequest(service, reply.prepared, time.perf_counter_ns())
    with contextlib.closing(running):
        await running.start()
        return reply.whole(await running.all_outputs())


async def _work(
    service: Service, rows: Iterator[Row], results: Results, show: Callable[[int], None]
) -> None:
    for row in rows:
        try:
            status, body = 200, await _answer(service, row)
        except Exception as error:
            if (refusal := ApiError.of(error)).status == 503:
                raise EngineError(str(error)) from None
            status, body = refusal.status, refusal.body()
        results.add(row, status, body.get("id", row.id), body)
        show(len(results))


async def _run(runtime: Runtime, options: ServerOptions, results: Results) -> None:
    service, missing = Service(runtime, options), results.missing()
    count, rows = runtime.loaded.settings.max_batch_size + _WAITING, iter(missing)
    with (
        contextlib.closing(service.compiler),
        progress_bar("Running", len(results) + len(missing)) as show,
    ):
        show(len(results))
        await asyncio.gather(*(_work(service, rows, results, show) for _ in missing[:count]))


def run_batch(config: Configuration, options: ServerOptions, given: Path, output: Path) -> None:
    rows = read_requests(given, str(config.settings.model), options)
    with open_results(output, rows) as results:
        if len(results):
            logger.info("%s already has %d of %d results", output, len(results), len(rows))
        if results.missing():
            with Runtime(config, Model(config.settings)) as runtime:
                asyncio.run(_run(runtime, options, results))
        results.sort()
    logger.info("%s has %d results, of which %d are errors", output, len(rows), results.errors)
