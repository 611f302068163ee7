"""Servers on the loopback address, for tests of data that is read over a network."""

import contextlib
import os
import subprocess
import sys

from tests.scripts import ROOT

_NUMBERS = """
import http.server

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = b"%s %d" % (self.path.rpartition("/")[2].encode(), self.client_address[1])
        self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n%s" % (len(body), body))

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""
_S3 = """
import threading
from moto.server import ThreadedMotoServer

(server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
print(server.get_host_and_port()[1], flush=True)
threading.Event().wait()
"""


@contextlib.contextmanager
def _serving(source, **variables):
    command, environment = [sys.executable, "-c", source], os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def numbers():
    """Gives the address of a keep-alive server that answers `GET /7` with 7 and the client's port."""
    return _serving(_NUMBERS)


@contextlib.contextmanager
def s3():
    """Runs moto's S3, and gives the variables that keep a client from looking for any other host or credentials."""
    variables = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(ROOT / "no-such-file"),
        "AWS_SHARED_CREDENTIALS_FILE": str(ROOT / "no-such-file"),
        "no_proxy": "127.0.0.1",
    }
    with _serving(_S3, **variables) as endpoint:
        yield variables | {"S3_ENDPOINT": endpoint}
