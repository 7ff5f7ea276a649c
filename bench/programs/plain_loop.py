"""What one writes first: stomp.py, and one insert, commit and acknowledgement for each message."""

import json
import signal
import sys
from urllib.parse import urlsplit

import psycopg
import stomp

source, destination = map(json.loads, sys.argv[1:])
url = urlsplit(source["url"])
database = psycopg.connect(destination["url"])
broker = stomp.Connection12([(url.hostname, url.port)], auto_decode=False)


class Copier(stomp.ConnectionListener):
    def on_message(self, frame):
        database.execute(
            "INSERT INTO copies (parameters, body) VALUES (%s, %s)", [json.dumps(frame.headers), frame.body]
        )
        database.commit()
        broker.ack(frame.headers["ack"])


broker.set_listener("", Copier())
broker.connect(url.username, url.password, wait=True)
broker.subscribe(f"/queue/{source['name']}", "loop", "client-individual")
signal.pause()
