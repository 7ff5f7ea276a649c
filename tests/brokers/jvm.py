"""How the Java brokers and their tools are launched."""

import functools
import re

from .fetch import Missing, need
from .process import run

# Skipping verification shortens start-up and costs nothing at peak; perf data would be left behind by SIGKILL.
_COMMON = ["-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote", "-XX:-UsePerfData"]
SERVER = [*_COMMON, "-XX:+UseG1GC", "-Xms512m", "-Xmx2g"]
TOOL = [*_COMMON, "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]


@functools.cache
def java():
    path = need("java")
    try:
        major = int(re.search(r"\d+", run(path, "--version"))[0])
    except RuntimeError:  # Java 8 has no --version
        major = 8
    if major < 17:
        raise Missing(f"Java 17 or later is needed, and {path} is older")
    return path
