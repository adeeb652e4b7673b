"""Debian's real etcd, as a child of a test."""

import base64
import json
import shutil
import ssl
import subprocess
import urllib.request

import trustme

from tests.support.ports import free_port
from tests.support.waiting import require, wait_for

USER, PASSWORD = "probed", "etcd-password-for-tests"


class Certificates:
    """An authority, with one certificate for the server and one for clients."""

    def __init__(self, folder):
        folder.mkdir()
        self.authority = trustme.CA()
        self.ca = str(folder / "ca.pem")
        self.authority.cert_pem.write_to_path(self.ca)
        self._folder = folder
        self.server = self.issue("server", "127.0.0.1")
        self.client = self.issue("client", "client.example.org")

    def issue(self, name, identity, **subject):
        """The paths of a certificate and its key."""
        issued = self.authority.issue_cert(identity, **subject)
        cert, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return str(cert), str(key)


class EtcdServer:
    """One member on free loopback ports. With `tls`, it demands client certificates."""

    def __init__(self, folder, *, tls=False, flags=()):
        require(shutil.which("etcd"), "needs etcd")
        folder.mkdir(parents=True)
        self.certificates = Certificates(folder / "tls") if tls else None
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{free_port()}"
        self.process = None
        self._log = folder / "log"
        self._locked = False
        peer = f"http://127.0.0.1:{free_port()}"
        self._argv = [
            "etcd",
            f"--data-dir={folder / 'data'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--heartbeat-interval=20",
            "--election-timeout=200",
            "--bcrypt-cost=4",
            *flags,
        ]
        if self.certificates:
            cert, key = self.certificates.server
            self._argv += [f"--cert-file={cert}", f"--key-file={key}", "--client-cert-auth"]
            self._argv += [f"--trusted-ca-file={self.certificates.ca}"]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._argv, stdout=log, stderr=log)
        try:
            wait_for(self._healthy, what="etcd to start")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self.process.kill()
        self.process.wait()

    def holders(self):
        found = self._call("kv/range", **_PREFIX).get("kvs", [])
        return sorted(base64.b64decode(entry["value"]).decode() for entry in found)

    def put(self, key, value):
        self._call("kv/put", key=_encode(key), value=_encode(value))

    def delete(self, key):
        self._call("kv/deleterange", key=_encode(key))

    def leases(self):
        return [lease["ID"] for lease in self._call("lease/leases").get("leases", [])]

    def grant(self, ttl_s):
        return self._call("lease/grant", TTL=ttl_s)["ID"]

    def revoke(self, lease):
        self._call("lease/revoke", ID=lease)

    def require_login(self, access="READWRITE"):
        """USER has that access under /probed/, and nowhere else."""
        for name in ("root", USER):
            self._call("auth/user/add", name=name, password=PASSWORD)
            self._call("auth/role/add", name=name)
            self._call("auth/user/grant", user=name, role=name)
        self._call("auth/role/grant", name=USER, perm={"permType": access, **_PREFIX})
        self._call("auth/enable")
        self._locked = True

    def _call(self, route, **body):
        headers = {}
        if self._locked:
            login = {"name": "root", "password": PASSWORD}
            headers["Authorization"] = self._fetch("v3/auth/authenticate", login, {})["token"]
        return self._fetch(f"v3/{route}", body, headers)

    def _fetch(self, path, body, headers):
        handlers = [urllib.request.ProxyHandler({})]
        if self.certificates:
            context = ssl.create_default_context(cafile=self.certificates.ca)
            context.load_cert_chain(*self.certificates.client)
            handlers.append(urllib.request.HTTPSHandler(context=context))
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, headers)
        with urllib.request.build_opener(*handlers).open(request, timeout=10) as page:
            return json.load(page)

    def _healthy(self):
        assert self.process.poll() is None, self._log.read_text()
        try:
            return self._fetch("health", None, {})["health"] == "true"
        except OSError:
            return False


def _encode(text):
    return base64.b64encode(text.encode()).decode()


_PREFIX = {"key": _encode("/probed/"), "range_end": _encode("/probed0")}
