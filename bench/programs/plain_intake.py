"""A plain Starlette endpoint that commits one row a request: python plain_intake.py URL PORT."""

import asyncio
import contextlib
import sys

import psycopg
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

CONNECTIONS = 16
INSERT = "INSERT INTO bridge_messages (queue, body, content_type) VALUES (%s, %s, %s)"
pool = asyncio.Queue()


@contextlib.asynccontextmanager
async def lifespan(app):
    for _ in range(CONNECTIONS):
        pool.put_nowait(await psycopg.AsyncConnection.connect(sys.argv[1], autocommit=True))
    yield


async def post(request):
    row = request.path_params["name"], await request.body(), request.headers.get("content-type")
    connection = await pool.get()
    try:
        await connection.execute(INSERT, row)
    finally:
        pool.put_nowait(connection)
    return Response(status_code=204)


app = Starlette(routes=[Route("/queues/{name}/messages", post, methods=["POST"])], lifespan=lifespan)
uvicorn.run(app, port=int(sys.argv[2]), access_log=False)
