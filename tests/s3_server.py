"""MinIO on loopback, with dummy keys."""

import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


def options(port, **changes):
    where = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "us-east-1"}}
    return {"key": KEY, "secret": SECRET, **where, **changes}


def environment(port):
    """What a command needs in place of `options`."""
    where = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_DEFAULT_REGION": "us-east-1"}
    return {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true", **where}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(program, directory):
    port, direct = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(directory)}
    settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(directory / "data")]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 60
            while True:
                assert server.poll() is None and time.monotonic() < deadline, "MinIO did not start"
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/minio/health/cluster"):
                    break
                time.sleep(0.1)
            yield port
        finally:
            server.kill()
