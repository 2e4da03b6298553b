"""A real S3-compatible server on loopback: SeaweedFS, from conda-forge."""

import json
from contextlib import contextmanager, suppress

import s3fs

from nextpick.utils.processes import find_free_port, run_child_process
from tests.support.deployment import wait_until
from tests.support.programs import install_conda_program

ACCESS_KEY, SECRET_KEY = "test", "test-secret"


@contextmanager
def run_s3_server(directory, bucket):
    """Yield the environment variables that point S3 clients to the server, once `bucket` is writable."""
    program = install_conda_program("seaweedfs", ">=4.18", "weed")
    credentials = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = "master", "volume", "filer", "s3"
    ports = {f"{service}.port{suffix}": find_free_port() for service in services for suffix in ("", ".grpc")}
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += ["-ip=127.0.0.1", "-dir=.", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none"]
    flags += ["-master.volumeSizeLimitMB=64", "-volume.max=40"]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    command = [program, "server", *flags]
    with run_child_process(command, directory / "weed.log", stop_timeout_seconds=0, cwd=directory) as server:
        filesystem = s3fs.S3FileSystem(key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=endpoint)

        def is_writable():
            server.check_alive()
            with suppress(Exception):
                filesystem.makedirs(bucket, exist_ok=True)
                filesystem.pipe_file(f"{bucket}/ready", b"yes")
                return True

        server.wait_for_output("S3 API Server")
        wait_until(is_writable, timeout_seconds=90, interval_seconds=0.5)
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
