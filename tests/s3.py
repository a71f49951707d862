"""A real S3 server on loopback: SeaweedFS, whose program is `weed`."""

import json
import shutil

import requests

from tests.harness import Process, free_port

WEED = shutil.which("weed")
SECRET = "s3cr3t-of-the-bucket"


class S3Server(Process):
    """Its URL names the endpoint and the keys, so a client looks up neither."""

    def __init__(self):
        super().__init__()
        self._ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.url = f"s3://tester:{SECRET}@values/prefix?endpoint={self.endpoint}&region=us-east-1"
        login = {"name": "tester", "credentials": [{"accessKey": "tester", "secretKey": SECRET}], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [login]}))
        with self.closed_on_failure():
            self.start()

    def start(self):
        options = {"dir": self.folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1"}
        options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "s3.port.iceberg": 0}
        options |= {"s3": "true", "s3.config": self.folder / "s3.json", **self._ports}
        self.launch([WEED, "server", *(f"-{name}={value}" for name, value in options.items())])
        self.wait_until(self._has_bucket, "the S3 server")

    def _has_bucket(self):
        try:
            requests.post(f"http://127.0.0.1:{self._ports['filer.port']}/buckets/values/ready", files={"file": b"."})
            return requests.get(f"{self.endpoint}/status").ok
        except requests.ConnectionError:
            return False
