"""pgqueuer on asyncpg and uvloop, with the same task as ours."""

import asyncio
import signal
import sys

import asyncpg
import uvloop
from pgqueuer import PgQueuer

from bench.programs.tasks import record


async def main(url, batch):
    queuer = PgQueuer.from_asyncpg_connection(await asyncpg.connect(url))

    @queuer.entrypoint("note")
    async def note(job):
        record(job.headers["n"], job.payload)

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, queuer.shutdown.set)
    await queuer.qm.run(batch_size=int(batch))


uvloop.run(main(*sys.argv[1:]))
