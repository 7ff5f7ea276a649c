"""`demo --serve`: a small shop whose flows keep moving, and failing, in a temporary folder."""

import random
import secrets
import tempfile
import threading
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from itertools import count
from pathlib import Path

import click
import msgspec

from bridge.cli import logs
from bridge.common.supervisor import start_thread
from bridge.config import load
from bridge.daemon.instance import Daemon
from bridge.errors import BridgeError
from bridge.message import Message
from bridge.operations.api import Bridge
from bridge.web.server import WebServer

CONFIG = """\
[queues.WEBSHOP]
[queues.CUSTOMERS]
[queues.CRM_OUTBOX]

[topics.ORDERS]
subscriptions.WAREHOUSE = {}
subscriptions.BILLING = {}
subscriptions.VIP_DESK = { filter = "tier = 'gold'" }

[rules.accept]
from = "WEBSHOP"
to = "ORDERS"

[rules.pick]
from = "WAREHOUSE"
task = { python = "shop:pick" }

[rules.invoice]
from = "BILLING"
task = { python = "shop:invoice" }
retry = { attempts = 4, delay = "45s" }

[rules.greet]
from = "VIP_DESK"
task = { python = "shop:accept" }

[rules.forward]
from = "CUSTOMERS"
to = "CRM_OUTBOX"

[rules.sync]
from = "CRM_OUTBOX"
task = { python = "shop:accept" }

[server]
tokens.demo = { secret = "SECRET", role = "operator", post = ["WEBSHOP"] }
"""
TASKS = """\
from bridge import Reject


def accept(message):
    pass


def pick(message):
    order = message.json()
    if order["quantity"] < 1:
        raise Reject(f"order {order['order']}: the quantity must be at least 1")
    if order["sku"] == "LAMP-OLD":
        raise Reject(f"order {order['order']}: LAMP-OLD is no longer stocked; use LAMP")


def invoice(message):
    if message.json()["order"] % 29 == 0 and message.attempt < 3:
        raise TimeoutError("the tax service did not answer")
"""
FIRST_ORDER, AT_ONCE = 48_200, 150


def _order(number: int) -> Message:
    dice = random.Random(number)
    rarity = 25 if number < FIRST_ORDER + AT_ONCE else 900
    sku = "LAMP-OLD" if number % (2 * rarity) == 7 else dice.choice(["DESK", "CHAIR", "LAMP", "SHELF"])
    quantity = -1 if number % rarity == 3 else dice.randint(1, 6)
    body = {"order": number, "sku": sku, "quantity": quantity, "ship_to": dice.choice(["Lyon", "Ghent", "Malmö"])}
    parameters = {
        "tier": dice.choice(["gold", "silver", "silver", "basic"]),
        "total": Decimal(dice.randint(900, 90_000)).scaleb(-2),
        "gift": dice.random() < 0.1,
        "placed_at": datetime.now(UTC).replace(microsecond=0),
    }
    text = msgspec.json.encode(body)
    return Message(text, parameters, f"order-{number}", f"cart-{number * 7}", content_type="application/json")


def _keep_posting(bridge: Bridge, stopped: threading.Event) -> None:
    numbers, pace = count(FIRST_ORDER + AT_ONCE), 3.0
    with suppress(BridgeError):
        while not stopped.wait(0.5):
            pace = min(8, max(1, pace + random.uniform(-0.3, 0.3)))
            bridge.post_many("WEBSHOP", [_order(next(numbers)) for _ in range(round(pace))])
            if random.random() < 0.4:
                bridge.post("CUSTOMERS", Message(b"<customer/>", content_type="application/xml"))


def serve(listen: str | None) -> None:
    logs.set_up("text", "critical")  # the failures are meant, and would push the link off the screen
    secret, stopped = secrets.token_urlsafe(18), threading.Event()
    with tempfile.TemporaryDirectory(prefix="queue-bridge-demo-") as folder:
        path = Path(folder, "bridge.toml")
        path.write_text(CONFIG.replace("SECRET", secret))
        path.with_name("shop.py").write_text(TASKS)
        daemon = Daemon(lambda: load(path), "demo")
        daemon.handle_signals()
        with Bridge.from_file(path) as bridge, WebServer(daemon.config, listen, daemon.databases) as server:
            daemon.on_reload = server.reload
            bridge.post_many("WEBSHOP", map(_order, range(FIRST_ORDER, FIRST_ORDER + AT_ONCE)))
            producer = start_thread("demo orders", lambda: _keep_posting(bridge, stopped))
            click.echo(
                f"A shop's orders are flowing, and a few of them fail. Open the console:\n\n"
                f"  {server.url}/login#{secret}\n\n"
                f"Try: open a dead letter of WAREHOUSE, mend its quantity, and replay it. Or post an order:\n\n"
                f"  curl -H 'Authorization: Bearer {secret}' {server.url}/queues/WEBSHOP/messages \\\n"
                f"""       --json '{{"order": 1, "sku": "DESK", "quantity": 0}}'\n\n"""
                f"The commands work on it too: queue-bridge status -c {path}\n"
                f"Ctrl-C stops it and leaves nothing behind.\n"
            )
            try:
                daemon.run()
            finally:
                stopped.set()
                producer.join(2)
