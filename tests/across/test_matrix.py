"""Every pair of transports, produced and checked with plain clients."""

from itertools import product

from tests.across.places import numbered, rule
from tests.clients import Plain

KINDS = ("activemq", "artemis", "rabbitmq", "kafka", "postgresql")
BODIES = [bytes(range(256)), "é日本😀".encode(), b"", bytes(300_000), *numbered(20)]
HEADERS = {"colour": "blue", "a_b": "1", "a-b": "é: C:\\new", "empty": ""}


def produced(kind, body):
    """With a correlation id and a content type, where that transport's own clients put them."""
    if kind in ("activemq", "artemis"):
        return Plain(body, HEADERS | {"correlation-id": "c-1", "content-type": "a/b"})
    if kind == "kafka":
        return Plain(body, HEADERS | {"bridge_correlation_id": "c-1", "bridge_content_type": "a/b"})
    return Plain(body, HEADERS, {"correlation_id": "c-1", "content_type": "a/b"})


def shows(found, expected):
    headers = {name: value.decode() if isinstance(value, bytes) else value for name, value in found.headers.items()}
    return (
        found.body == expected.body
        and expected.headers.items() <= headers.items()
        and expected.properties.items() <= found.properties.items()
    )


def test_all_25_pairs(site, at, name):
    pairs = {f"{a}_{b}": (at(a), at(b)) for a, b in product(KINDS, KINDS)}
    site.configure(
        "".join(
            rule(pair, source.table(f"{name}.{pair}.in"), to=target.table(f"{name}.{pair}.out"))
            for pair, (source, target) in pairs.items()
        )
    )
    for pair, (source, _) in pairs.items():
        source.client.send(f"{name}.{pair}.in", [produced(source.kind, body) for body in BODIES])
    site.drain()

    delivered = {row["name"]: row["delivered"] for row in site.json("status") if row["kind"] == "rule"}
    assert delivered == dict.fromkeys(pairs, len(BODIES))
    for pair, (_, target) in pairs.items():
        copies = target.client.receive(f"{name}.{pair}.out", len(BODIES))
        for copy, body in zip(copies, BODIES, strict=True):
            expected = produced(target.kind, body)
            if not target.is_database:
                expected.headers = expected.headers | {"OriginalQueueName": f"{name}.{pair}.in"}
            assert shows(copy, expected), pair
