import re
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3

from bridge.web import throttle
from tests.brokers import certificates
from tests.support import eventually
from tests.web.client import SECRETS, Served, tokens


def test_without_tokens_only_the_health_checks_are_open_until_a_reload(site):
    site.configure("[queues.IN]")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        site.env["NOTIFY_SOCKET"] = str(site.folder / "notify")
        systemd.bind(site.env["NOTIFY_SOCKET"])
        systemd.settimeout(30)

        def told(word):
            while word not in (text := systemd.recv(4096).decode()):
                pass
            return text

        served = Served(site)
        told("READY=1"), told("WATCHDOG=1")
        assert "no token is configured" in served.instance.log
        assert b"Nobody can sign in yet" in served.request("GET", "/login").data
        paths = ("/healthz", "/readyz", "/metrics", "/api/status", "/")
        assert [served.request("GET", path).status for path in paths] == [200, 200, 401, 401, 303]
        assert served.post("IN").status == 401

        site.configure(f"[queues.NEW]\n[server]\n{tokens('NEW')}")
        served.instance.signal(signal.SIGHUP)
        told("RELOADING=1"), told("READY=1")
        assert served.post("NEW").status == 204
        visitor = served.sign_in()

        site.configure('[server]\nlisten = "127.0.0.1:1"')
        served.instance.signal(signal.SIGHUP)
        assert "server.listen: a change here needs a restart" in told("reload refused")
        assert served.post("NEW").status == 204

        site.configure(f"[queues.NEW]\n[server]\n{tokens('NEW').replace('0123', 'rotated')}")
        served.instance.signal(signal.SIGHUP)
        told("RELOADING=1"), told("READY=1")
        assert served.post("NEW").status == 401
        assert visitor.request("GET", "").status == 303
        served.instance.signal(signal.SIGTERM)
        told("STOPPING=1")
        assert served.instance.process.wait(30) == 0


def test_tls_and_a_renewed_certificate_under_run_serve(site):
    files = certificates()

    def configure(cert, key):
        site.configure(f'[queues.IN]\n[server]\ntls = {{ cert_file = "{cert}", key_file = "{key}" }}\n{tokens("IN")}')

    configure(files.server_cert, files.server_key)
    served = Served(site, "--serve", command="run", ca_certs=files.ca)
    assert served.url.startswith("https://") and served.post("IN").status == 204
    assert "Secure" in served.sign_in().welcome.headers["set-cookie"]
    configure(files.server_cert, files.client_key)
    served.instance.signal(signal.SIGHUP)
    served.instance.logged("the key is not this certificate's")
    configure(files.client_cert, files.client_key)
    served.instance.signal(signal.SIGHUP)
    served.instance.logged("reloaded")
    assert ssl.get_server_certificate(served.address) in Path(files.client_cert).read_text()
    assert served.instance.stop() == 0


def test_faults_at_the_start(site):
    site.configure("""
        [server]
        tls = { cert_file = "missing.pem" }
        tokens.a = { secret = "${NOT_SET_ANYWHERE}", role = "viewer" }
        tokens.b = { secret = "", role = "viewer" }
        tokens.c = { secret = "the-same-twice", role = "viewer" }
        tokens.d = { secret = "the-same-twice", role = "operator" }
    """)
    lines = site.cli("serve", status=2).stderr.splitlines()
    keys = ["server.tokens.a.secret", "server.tokens.b.secret", "server.tokens.d.secret", "server.tls.cert_file"]
    assert [line.split(": ")[1] for line in lines] == keys
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        site.configure(f'[server]\nlisten = "{address}"')
        fault = site.cli("serve", status=1).stderr
    assert fault == f"error: server.listen: cannot listen on {address}: Address already in use\n"


def test_the_demo_has_failures_to_try_things_on_and_leaves_nothing(site):
    demo = site.start("--serve", "--listen", "127.0.0.1:0", command="demo", wait=False)
    url, secret, config = eventually(
        lambda: re.search(r"(http\S+)/login#(\S+).*status -c (\S+)", demo.output, re.S)
    ).groups()

    def has(path):
        return urllib3.request("GET", f"{url}/api/{path}", headers={"Authorization": f"Bearer {secret}"}).json()[
            "messages"
        ]

    eventually(lambda: has("dead") and has("retries"))
    assert demo.stop() == 0
    assert not Path(config).parent.exists()


@pytest.mark.parametrize("path", ["/", "/login", "/api/status", "/metrics", "/static/console.css", "/nothing"])
def test_every_answer_forbids_framing_and_foreign_content(served, path):
    headers = served.request("GET", path, SECRETS["viewer"]).headers
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert headers["X-Content-Type-Options"] == "nosniff"


def test_wrong_tokens_are_slowed_down_and_a_right_one_gets_in_meanwhile(site):
    site.configure(f"[queues.IN]\n[server]\n{tokens('IN')}")
    served = Served(site)
    assert {served.post("IN", token="wrong").status for _ in range(throttle.FREE_A_MINUTE)} == {401}
    assert "wrong tokens" not in served.instance.log

    def held(path):
        started, form = time.monotonic(), {"Content-Type": "application/x-www-form-urlencoded"}
        assert served.request("POST", path, "wrong", form, body="token=wrong").status == 401
        return time.monotonic() - started

    with ThreadPoolExecutor() as threads:
        waits = threads.map(held, ["/queues/IN/messages", "/api/dead/replay", "/login"])
        served.instance.logged("many wrong tokens")
        assert served.post("IN").status == 204 and served.sign_in().welcome.status == 303
    assert min(waits) > throttle.WAIT / 2
    assert served.instance.log.count("many wrong tokens") == 1
