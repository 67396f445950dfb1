"""A registry that a test can watch, and make fail."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from keelvm_build.architectures import ALL, HOST
from tests.images import entry, write_tar

OCI = "application/vnd.oci.image"


class Registry(ThreadingHTTPServer):
    """It counts requests for manifests, as Docker Hub does, and answers 429 past `limit`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.files, self.asked, self.limit = folder, {}, [], 100
        self.downloads = []
        self.reference = f"127.0.0.1:{self.server_port}/app:latest"

    def publish(self, version, arch=HOST, below=()):
        """`below` are more layers, each as its entries."""
        tars = [
            write_tar(self.folder / "layer", entries).read_bytes()
            for entries in (*below, [entry("version", version)])
        ]
        layers = [self.add("layer.v1.tar", tar) for tar in tars]
        config = {"rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}}
        config["architecture"] = arch.name
        config = self.add("config.v1+json", json.dumps(config).encode())
        self.files["latest"] = json.dumps(
            {"schemaVersion": 2, "config": config, "layers": layers}
        ).encode()
        return self.add("manifest.v1+json", self.files["latest"])

    def publish_for_each_architecture(self, suffix=b""):
        manifests = [
            self.publish(a.name.encode() + suffix, a)
            | {"platform": {"os": "linux", "architecture": a.name}}
            for a in ALL
        ]
        self.files["latest"] = json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()
        self.add("index.v1+json", self.files["latest"])

    def add(self, kind, content):
        self.files[digest := f"sha256:{hashlib.sha256(content).hexdigest()}"] = content
        return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(content)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, status = self.path.rpartition("/")[2], 200
        if "/manifests/" in self.path:
            self.server.asked.append(name.partition(":")[0])
            status = 429 if len(self.server.asked) > self.server.limit else 200
        else:
            self.server.downloads.append(name)
        body = self.server.files.get(name, b"") if status == 200 else b""
        self.send_response(status)
        kind = "index" if b'"manifests"' in body else "manifest"
        self.send_header("Content-Type", f"{OCI}.{kind}.v1+json")
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("Retry-After", "60")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
