"""Redis or Valkey with a password: alone or as a cluster, and with or without TLS."""

import subprocess
import tempfile
import time
from urllib.parse import quote

from tests.support.remotes.base import Remote, flipped, free_port, program, wait_for_port

PASSWORD = "pass/word@ #1?"
_SLOTS = 16384


class Redis(Remote):
    def __init__(self, size_bytes=128 << 20, nodes=1, tls=False, flavor="redis", flags=()):
        super().__init__(size_bytes)
        self._binary = program(f"{flavor}-server", "`make test` installs it")
        self._scheme, self._flags = flavor + "s" * tls, list(flags)
        self._nodes, self._has_tls = nodes, tls

    def prepare(self):
        self._ports = [(free_port(), free_port()) for _ in range(self._nodes)]
        self.port = self._ports[0][0]
        self.url = f"{self._scheme}://:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}"
        self._folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ucm-redis-"))
        self._certificate = f"{self._folder}/certificate.pem"
        if self._has_tls:
            command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
            command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
            command += " -keyout key.pem -out certificate.pem"
            subprocess.run(command.split(), cwd=self._folder, check=True, capture_output=True)
            self.url += f"?ca_file={self._certificate}"

    def start(self):
        """Starts empty."""
        import redis

        self.processes = [self._spawn(*ports) for ports in self._ports]
        settings = {"ssl": True, "ssl_ca_certs": self._certificate} if self._has_tls else {}
        self.clients = [
            redis.Redis("127.0.0.1", port, password=PASSWORD, protocol=2, **settings)
            for port, _ in self._ports
        ]
        for process, client, (port, _) in zip(
            self.processes, self.clients, self._ports, strict=True
        ):
            self.cleanup.callback(client.close)
            wait_for_port(process, port)
        if self._nodes > 1:
            self._form_cluster()

    def names(self):
        return set(self._keys())

    def get(self, name):
        client, key = self._keys()[name]
        return client.get(key)

    def set(self, name, value):
        self.clients[0].set("ucm-v1/{" + name.replace("-", "}-"), value, ex=10 * 365 * 86400)

    def spoil(self, names):
        for client, key in map(self._keys().get, names):
            client.set(key, flipped(client.get(key)), keepttl=True)

    def lose(self, names):
        for client, key in map(self._keys().get, names):
            client.delete(key)

    def age(self, seconds):
        for client, key in self._keys().values():
            client.pexpire(key, client.pttl(key) - round(seconds * 1000))

    def add_replica(self, primary):
        """Returns its port and a client, once it is in step with the node of that number."""
        import redis

        ports = free_port(), free_port()
        self.processes.append(process := self._spawn(*ports))
        wait_for_port(process, ports[0])
        client = redis.Redis("127.0.0.1", ports[0], password=PASSWORD, protocol=2)
        self.cleanup.callback(client.close)
        if self._nodes == 1:
            client.replicaof("127.0.0.1", self.port)
        else:
            node = self.clients[primary].execute_command("CLUSTER", "MYID")
            client.execute_command("CLUSTER", "MEET", "127.0.0.1", *self._ports[primary])
            while node not in client.execute_command("CLUSTER", "NODES"):
                time.sleep(0.05)
            client.execute_command("CLUSTER", "REPLICATE", node)
        while client.info("replication").get("master_link_status") != "up":
            time.sleep(0.05)
        return ports[0], client

    def _keys(self):
        found = ((client, key) for client in self.clients for key in client.keys("ucm-v1/*"))
        return {key[len("ucm-v1/") :].translate(None, b"{}").decode(): (c, key) for c, key in found}

    def _spawn(self, port, bus_port):
        flags = {"bind": "127.0.0.1", "port": port, "requirepass": PASSWORD, "save": ""}
        flags |= {"dir": tempfile.mkdtemp(dir=self._folder), "maxmemory-policy": "allkeys-lru"}
        flags |= {"maxmemory": self.size_bytes // self._nodes, "maxmemory-samples": 64}
        flags |= {"masterauth": PASSWORD, "repl-diskless-sync-delay": 0}
        if self._has_tls:
            flags |= {"port": 0, "tls-port": port, "tls-auth-clients": "no", "tls-cluster": "yes"}
            flags |= {"tls-key-file": f"{self._folder}/key.pem", "tls-cert-file": self._certificate}
            flags |= {"tls-ca-cert-file": self._certificate}
        if self._nodes > 1:
            flags |= {"cluster-enabled": "yes", "cluster-port": bus_port}
        argv = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        return subprocess.Popen([self._binary, *argv, *self._flags], stdout=subprocess.DEVNULL)

    def _form_cluster(self):
        for number, client in enumerate(self.clients):
            first, end = (_SLOTS * each // self._nodes for each in (number, number + 1))
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            for ports in self._ports[:number]:
                client.execute_command("CLUSTER", "MEET", "127.0.0.1", *ports)
        while any(
            b"state:ok" not in each.execute_command("CLUSTER", "INFO") for each in self.clients
        ):
            time.sleep(0.05)
