"""etcd, kube-apiserver and kube-controller-manager on loopback. There is no node, so no pod is scheduled."""

import contextlib
import json
import secrets
import subprocess
import sys
from pathlib import Path

from support import SOURCE, eventually, free_ports, run, say


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder, namespace):
        super().__init__()
        self.folder, self.namespace = folder, namespace
        self.programs = Path(run(SOURCE / "tools/kubernetes", timeout=900).stdout.strip())
        self.config = folder / "kubeconfig"

    def __enter__(self):
        with contextlib.ExitStack() as started:
            self.boot(started)
            self.push(started.pop_all())
        return self

    def boot(self, started):
        folder, token = self.folder, secrets.token_hex()
        folder.mkdir()
        client, peer, api = free_ports(3)
        etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://127.0.0.1:{api}", "certificate-authority": f"{folder}/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": self.namespace}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps(config))
        self.start(
            started,
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        self.start(
            started,
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={api}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
        )
        eventually("the API server is ready", lambda: self.kubectl("get", "--raw=/readyz", check=False).stdout == "ok")
        self.start(
            started,
            "kube-controller-manager",
            f"--kubeconfig={self.config}",
            "--controllers=deployment,replicaset,statefulset,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )
        say("the API server is ready")

    def start(self, started, program, *options):
        log = self.folder / f"{program}.log"
        with open(log, "w") as output:
            process = subprocess.Popen([self.programs / program, *options], stdout=output, stderr=output)

        def stop(failure, *_):
            process.kill()
            process.wait()
            if failure:
                print(f"--- {program}", *log.read_text().splitlines()[-15:], sep="\n", file=sys.stderr)

        started.push(stop)

    def kubectl(self, *words, **options):
        own = [f"--kubeconfig={self.config}", f"--cache-dir={self.folder}/cache"]
        return run(self.programs / "kubectl", *own, *words, **options)

    def get(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json").stdout)["items"]
