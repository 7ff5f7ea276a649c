"""The parts of the broker helper that a broken test elsewhere would not point to."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.brokers import Missing, Proxy, docker
from tests.brokers.process import gone, run, wait_until


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(5)
        yield listener


def connect(proxy):
    return socket.create_connection((proxy.host, proxy.port), timeout=5)


def accept(server):
    peer, _ = server.accept()
    peer.settimeout(5)
    return peer


def test_proxy_delays_both_ways_and_cuts(server):
    with Proxy(server.getsockname()[1], delay=0.05) as proxy, connect(proxy) as client, accept(server) as peer:
        began = time.monotonic()
        client.sendall(b"a")
        peer.sendall(peer.recv(1))
        assert client.recv(1) == b"a"
        assert time.monotonic() - began >= 0.1
        proxy.cut()
        assert client.recv(1) == peer.recv(1) == b""


def test_stalled_connections_stay_stalled_after_resume(server):
    with Proxy(server.getsockname()[1]) as proxy, connect(proxy) as old, accept(server) as old_peer:
        proxy.stall()
        old.sendall(b"lost")
        old.close()
        proxy.resume()
        with connect(proxy) as new, accept(server) as new_peer:
            new.sendall(b"b")
            assert new_peer.recv(1) == b"b"
        old_peer.setblocking(False)
        with pytest.raises(BlockingIOError):
            old_peer.recv(1)


def test_a_daemon_dies_with_its_owner():
    code = "from tests.brokers.process import *; d = Daemon(['sleep', 60], '/dev/null'); print(d.pid); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], cwd=docker.COMPOSE_FILE.parent, **pipes) as owner:
        daemon = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
    wait_until(lambda: gone(daemon), "the daemon to die", timeout=10)


def test_compose_file_is_valid_pinned_and_on_loopback():
    try:
        command = docker.client()
    except Missing as reason:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(reason))
    services = json.loads(run(*command, "-f", docker.COMPOSE_FILE, "config", "--format", "json"))["services"]
    del services["certificates"]  # runs once and exits
    assert set(services) == {"postgres", "activemq", "artemis", "rabbitmq", "kafka"}
    for service in services.values():
        assert service["image"].partition(":")[2][:1].isdigit()
        assert service["healthcheck"]["test"]
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
