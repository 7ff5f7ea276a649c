"""Runs one mq-bridge route, given as JSON, until SIGTERM."""

import json
import signal
import sys

from mq_bridge import Route

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with Route.from_config(json.loads(sys.argv[1])):
    signal.sigwait([signal.SIGTERM])
