"""Runs the admitted pods as Docker containers, in place of a kubelet: their commands, variables, mounts and probes."""

import base64
import json
import re
import sys

from support import QUESTION, SECRET, docker, eventually, logs, run, say


class Node:
    def __init__(self, project, admitted):
        self.project, self.services = project, admitted["services"]
        self.data = {item["metadata"]["name"]: item["data"] for item in admitted["configmaps"]}
        for secret in admitted["secrets"]:
            values = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            self.data[secret["metadata"]["name"]] = values
        docker("network", "create", "--internal", project.id)
        project.cleanup.callback(docker, "network", "rm", project.id)

    def variables(self, pod):
        values = {}
        for variable in pod["spec"]["containers"][0]["env"]:
            name, source = variable["name"], variable.get("valueFrom", {})
            if "fieldRef" in source:
                values[name] = pod["metadata"][source["fieldRef"]["fieldPath"].removeprefix("metadata.")]
            elif key := source.get("secretKeyRef"):
                if key["key"] in self.data[key["name"]] or not key.get("optional"):
                    values[name] = self.data[key["name"]][key["key"]]
            else:
                values[name] = re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], variable["value"])
        return [f"--env={name}={value}" for name, value in values.items()]

    def mounts(self, pod):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in pod["spec"]["containers"][0]["volumeMounts"]:
            volume = volumes[mount["name"]]
            source = volume.get("secret", {}).get("secretName") or volume.get("configMap", {}).get("name")
            if not source:
                yield f"--tmpfs={mount['mountPath']}:mode=1777"
                continue
            folder = self.project.scratch / "volumes" / source
            if not folder.exists():
                folder.mkdir(parents=True)
                folder.chmod(0o755)
                for name, text in self.data[source].items():
                    (folder / name).write_text(text)
                    (folder / name).chmod(0o644)
            yield f"--volume={folder / mount.get('subPath', '')}:{mount['mountPath']}:ro"

    def names(self, pod):
        for service in self.services:
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                yield service["metadata"]["name"]
                if pod["spec"].get("subdomain") == service["metadata"]["name"]:
                    yield f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}"

    def start(self, pod):
        container, name = pod["spec"]["containers"][0], f"{self.project.id}-{pod['metadata']['name']}"
        image = container["image"] if container["name"] == "muster" else f"{self.project.id}:{container['name']}"
        user = "{runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"])
        options = [f"--name={name}", f"--network={self.project.id}", f"--user={user}", "--read-only", "--cap-drop=ALL"]
        options += [f"--memory={container['resources']['limits']['memory']}B"]
        options += [*self.variables(pod), *self.mounts(pod), *[f"--network-alias={it}" for it in self.names(pod)]]

        def remove(failure, *_):
            if failure:
                print(f"--- {name}", *logs(name).splitlines()[-12:], sep="\n", file=sys.stderr)
            docker("rm", "--force", name, check=False)

        self.project.cleanup.push(remove)
        docker("run", "--detach", *options, image, *container.get("command", []), *container.get("args", []))
        return name


def fetch(container, port, path):
    url = f"http://127.0.0.1:{port}{path}"
    return run("docker", "exec", container, "timeout", "5", "busybox", "wget", "-q", "-O", "-", url, check=False)


def await_probes(name, pod):
    container = pod["spec"]["containers"][0]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
    assert len(probes) >= 2
    eventually(
        f"the probes of {name} pass",
        lambda: all(fetch(name, ports[probe["port"]], probe["path"]).returncode == 0 for probe in probes),
    )


def stop_as_a_kubelet_does(name, pod):
    # The hook's own process is killed if the container ends first, so its status says nothing.
    docker("exec", name, *pod["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"], check=False)
    docker("stop", f"--time={pod['spec']['terminationGracePeriodSeconds']}", name)
    assert docker("inspect", "--format={{.State.ExitCode}}", name) == "0", logs(name)


def check(project, admitted, triggers):
    node = Node(project, admitted)
    started = {node.start(pod): pod for pod in admitted["pods"]}
    [jaeger], [web], brokers = ([name for name in started if f"-{role}-" in name] for role in ["jaeger", "web", "nats"])
    for name in sorted(started.keys() - {jaeger}):
        await_probes(name, started[name])
    say("as containers, the pods pass their probes")

    def output(*words):
        return json.loads(docker("exec", web, "muster", "run", *words, "--json"))["output"]

    assert "lease" in output("brief", QUESTION)
    assert output("teller").strip() == SECRET
    for broker in brokers:
        accounts = json.loads(fetch(broker, 8222, "/jsz?consumers=true&config=true").stdout)["account_details"]
        streams = [(account["name"], stream) for account in accounts for stream in account.get("stream_detail", [])]
        assert {stream["config"]["num_replicas"] for _, stream in streams} == {3}
        consumers = {(name, it["name"], c["name"]) for name, it in streams for c in it.get("consumer_detail", [])}
        assert {(it["account"], it["stream"], it["consumer"]) for it in triggers} <= consumers, consumers
        # KEDA asks a consumer's leader. It finds that node by the first label of a route, if none is advertised.
        server = json.loads(fetch(broker, 8222, "/varz").stdout)
        leaders = {c["cluster"]["leader"] for _, it in streams for c in it.get("consumer_detail", [])}
        routes = {url.split(".")[0] for url in server["cluster"]["urls"]}
        assert not server.get("connect_urls") and leaders <= routes, (leaders, server)
        assert "Violation" not in logs(broker), logs(broker)
    say("runs complete on three brokers, each of which has every stream and the consumers that KEDA is told to watch")

    stop_as_a_kubelet_does(brokers[0], started[brokers[0]])
    assert "Entering lame duck mode" in logs(brokers[0]), logs(brokers[0])
    assert "lease" in output("brief", QUESTION)
    assert docker("inspect", "--format={{.State.Running}}", jaeger) == "true", logs(jaeger)
    say("a broker stops as a lame duck within its grace period, and a run completes on the other two")
