"""POST /queues/NAME/messages. Plain ASGI, since this is the one path where each microsecond counts."""

import asyncio
import time
from collections import Counter

from starlette.types import Receive, Scope, Send

from bridge.common import log
from bridge.common.supervisor import in_background
from bridge.contracts import Delivery
from bridge.errors import BridgeError, DeliveryError, Down, Reject
from bridge.operations.post import prepare
from bridge.tasks.http_headers import from_headers
from bridge.transports.database.destination import Conflict
from bridge.web import uploads
from bridge.web.errors import HttpError
from bridge.web.service import Service

MOST_REQUESTS = 2000
MAX_KEY = 500
MAX_DECODING = 8  # threads that turn large uploads into messages
_ACCEPTED = {"type": "http.response.start", "status": 204}, {"type": "http.response.body"}


class PostBatcher:
    """Posts the messages of one queue's requests. Those that arrive during a commit share the next commit."""

    def __init__(self, service: Service, name: str) -> None:
        self.service = service
        self.name = name
        self._waiting: dict[Delivery, asyncio.Future[DeliveryError | None]] = {}
        self._posting: asyncio.Task[None] | None = None
        self._stuck = False
        self._logged_at = float("-inf")

    def post(self, delivery: Delivery) -> "asyncio.Future[DeliveryError | None]":
        if self._stuck:
            raise self.outage(Down("an earlier message is still not confirmed"))
        answer = self._waiting[delivery] = asyncio.get_running_loop().create_future()
        self._posting = self._posting or asyncio.create_task(self._post_all())
        return answer

    async def _post_all(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, {}
            await self._post(batch)
        self._posting = None

    async def _post(self, batch: "dict[Delivery, asyncio.Future[DeliveryError | None]]") -> None:
        timeout = self.service.config.server.timeout
        deliveries = list(batch)
        try:
            posted = asyncio.wrap_future(in_background(lambda: self._deliver(deliveries)))
        except RuntimeError as error:  # no thread can be started; the batcher must live on for later requests
            posted = asyncio.get_running_loop().create_future()
            posted.set_result(dict.fromkeys(batch, Down(str(error))))
        await asyncio.wait([posted], timeout=timeout)
        if posted.done():
            failures = posted.result()
        else:  # refuse new requests until this post ends, so that nothing piles up behind it
            batch, self._waiting, self._stuck = batch | self._waiting, {}, True
            failures = dict.fromkeys(batch, Down(f"not confirmed within {timeout:g} s"))
        for delivery, answer in batch.items():
            if not answer.cancelled():
                answer.set_result(failures.get(delivery))
        await posted
        self._stuck = False

    def _deliver(self, deliveries: list[Delivery]) -> dict[Delivery, DeliveryError]:
        try:
            return self.service.posters.to(self.name).post_each(deliveries)
        except (Exception, SystemExit) as error:  # a plugin's destination can raise anything
            if not isinstance(error, BridgeError):
                log.exception("internal error")
            return dict.fromkeys(deliveries, Down(str(error)))

    def outage(self, cause: DeliveryError) -> HttpError:
        """Logs the cause and returns a 503 without it, because it names servers that a sender should not learn of."""
        if time.monotonic() > self._logged_at + 10:
            self._logged_at = time.monotonic()
            log.warning("intake refused", queue=self.name, reason=str(cause))
        return HttpError(503, f"{self.name} could not confirm the message; send it again")


class HttpIntake:
    def __init__(self) -> None:
        self.answers: Counter[tuple[str, int]] = Counter()  # by queue and status
        self._uploads = uploads.Uploads()
        self._batchers: dict[str, PostBatcher] = {}
        self._requests = 0
        self._decoding = asyncio.Semaphore(MAX_DECODING)

    async def handle(self, service: Service, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Posts the request's message and answers 204. Otherwise it raises HttpError, which the caller sends."""
        self._requests += 1
        try:
            await self._take(service, name, scope, receive)
        except HttpError as refusal:
            is_known = name in service.config.queues or name in service.config.topics
            self.answers[name if is_known else "", refusal.status] += 1
            raise
        else:
            self.answers[name, 204] += 1
            for event in _ACCEPTED:
                await send(event)
        finally:
            self._requests -= 1

    async def _take(self, service: Service, name: str, scope: Scope, receive: Receive) -> None:
        pairs = [(header.decode("latin-1"), value.decode("latin-1")) for header, value in scope["headers"]]
        headers, config = dict(pairs), service.config
        caller = service.access.by_header(headers.get("authorization"), basic=True)
        if name not in caller.post:
            if name in config.queues or name in config.topics:
                raise HttpError(403, f"the token {caller.name} may not post to {name}")
            raise HttpError(404, f"no queue or topic is named {name!r:.200}")
        if len(headers) < len(pairs):
            for header in ("idempotency-key", "transfer-encoding"):
                if sum(other == header for other, _ in pairs) > 1:
                    raise HttpError(400, f"the header {header.title()} is given twice")
        uploads.check_framing(headers)
        key = headers.get("idempotency-key")
        if key is not None:
            if not 0 < len(key) <= MAX_KEY:
                raise HttpError(400, f"Idempotency-Key must have 1 to {MAX_KEY} characters")
            key = f"{caller.name!r} {key}"  # so that the keys of two senders cannot collide
        if self._requests > MOST_REQUESTS:
            raise HttpError(503, "too many requests at once")
        declared, server = headers.get("content-length"), config.server
        if not ("is_whole" in scope and declared and int(declared) <= server.max_body):  # the usual case needs no timer
            receive = uploads.bounded(receive, declared, server.max_body, server.timeout)
        body, more = await uploads.read_small(receive)
        if not more:
            return await self._post(service, name, _delivery(pairs, body, key))
        async with self._uploads.read_rest(body, receive, server.timeout) as body:
            async with self._decoding:  # a large body takes too long to check and hash on the event loop
                delivery = await asyncio.wrap_future(in_background(lambda: _delivery(pairs, body, key)))
            await self._post(service, name, delivery)

    async def _post(self, service: Service, name: str, delivery: Delivery) -> None:
        batcher = self._batchers.get(name)
        if batcher is None or batcher.service is not service:
            batcher = self._batchers[name] = PostBatcher(service, name)
        failure = await batcher.post(delivery)
        if isinstance(failure, Reject):
            raise HttpError(409 if isinstance(failure, Conflict) else 422, str(failure))
        if failure:
            raise batcher.outage(failure)


def _delivery(headers: list[tuple[str, str]], body: bytes, key: str | None) -> Delivery:
    try:
        return prepare(from_headers(headers, body), key)
    except ValueError as error:
        raise HttpError(400, str(error)) from None
