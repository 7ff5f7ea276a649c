"""A served site, as an HTTP client and as a browser without scripts see it."""

import html
import json
import re
from urllib.parse import urlencode

import urllib3

SECRETS = {name: f"{name}-0123456789abcdef" for name in ("crm", "erp", "viewer", "ops")}


def tokens(*queues):
    """The keys for [server]: crm and erp may post to the queues."""
    rights = {"viewer": 'role = "viewer"', "ops": 'role = "operator"'}
    return "".join(
        f'tokens.{name} = {{ secret = "{secret}", {rights.get(name, f"post = {json.dumps(queues)}")} }}\n'
        for name, secret in SECRETS.items()
    )


def bearer(name):
    return {"Authorization": f"Bearer {SECRETS.get(name, name)}"} if name else {}


class Served:
    def __init__(self, site, *arguments, command="serve", **pool):
        self.site = site
        self.instance = site.start(*arguments, "--listen", "127.0.0.1:0", command=command)
        self.url, port = re.search(r"url=(\S+:(\d+))", self.instance.log).groups()
        self.address = "127.0.0.1", int(port)
        self._pool = urllib3.PoolManager(retries=False, timeout=60, maxsize=32, **pool)

    def request(self, method, path, token=None, headers=None, **options):
        return self._pool.request(method, self.url + path, headers=bearer(token) | (headers or {}), **options)

    def post(self, queue, body=b"x", token="crm", headers=None, key=None):
        headers = (headers or {}) | ({"Idempotency-Key": key} if key is not None else {})
        return self.request("POST", f"/queues/{queue}/messages", token, headers, body=body)

    def api(self, path, terms=None, status=200, token="ops"):
        """A POST if there are terms."""
        answer = self.request("GET" if terms is None else "POST", "/api" + path, token, json=terms)
        assert answer.status == status, answer.data
        return answer.json()

    def sign_in(self, name="ops"):
        return Visitor(self, name)


class Visitor:
    def __init__(self, served, name):
        self.served = served
        self.cookies = {}
        self.welcome = self.send("login", {"token": SECRETS[name]})
        self.csrf = re.search(r'name="csrf" value="(\w+)"', self.page("activity"))[1]

    def request(self, method, address, headers=None, **options):
        cookies = {"Cookie": "; ".join(map("=".join, self.cookies.items()))}
        answer = self.served.request(method, "/" + address, headers=cookies | (headers or {}), **options)
        for line in answer.headers.getlist("set-cookie"):
            name, _, value = line.partition(";")[0].partition("=")
            self.cookies[name] = value
        return answer

    def page(self, address, status=200):
        answer = self.request("GET", address)
        if answer.status == 303:
            return self.page(answer.headers["location"], status)
        assert answer.status == status, answer.data
        return answer.data.decode()

    def send(self, address, fields, headers=None):
        headers = {"Content-Type": "application/x-www-form-urlencoded"} | (headers or {})
        return self.request("POST", address, headers, body=urlencode(fields, True))

    def submit(self, address, **fields):
        """Returns the page that follows."""
        answer = self.send(address, {"csrf": self.csrf, **fields})
        return self.page(answer.headers["location"]) if answer.status == 303 else answer.data.decode()


def addresses(page, start):
    """The links and form actions that begin so."""
    return [html.unescape(found) for found in re.findall(rf'(?:href|action)="({start}\?[^"]*)"', page)]
