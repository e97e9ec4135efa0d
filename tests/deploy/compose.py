"""`make test-compose`: the output of `muster deploy compose`, running on a Docker engine."""

import json
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import images
from support import QUESTION, SECRET, docker, eventually, free_ports, logs, main, run, say

PROCESSES = ["leader", "gate", "researcher", "writer", "reviewer", "teller", "web"]


class Stack:
    def __init__(self, project):
        self.project = project
        self.folder = project.root / "deploy/compose"
        has_plugin = run("docker", "compose", "version", check=False).returncode == 0
        self.program = ["docker", "compose"] if has_plugin else ["docker-compose"]
        nats, self.web, jaeger = free_ports(3)
        self.env = {
            "COMPOSE_PROJECT_NAME": project.id,
            "COMPOSE_HTTP_TIMEOUT": "240",
            "NATS_IMAGE": f"{project.id}:nats",
            "JAEGER_IMAGE": f"{project.id}:jaeger",
            "NATS_PORT": str(nats),
            "WEB_PORT": str(self.web),
            "JAEGER_PORT": str(jaeger),
        }
        with open(self.folder / ".env", "a") as variables:
            variables.write(f"TELLER_SECRET='{SECRET}'\n")
        project.env = {"NATS_URL": f"nats://127.0.0.1:{nats}", "NATS_NKEY": ".muster/keys/operator.key"}
        project.cleanup.push(self.remove)

    def compose(self, *words):
        return run(*self.program, *words, cwd=self.folder, env=self.env).stdout

    def remove(self, failure, *_):
        try:
            if failure:
                print(self.compose("ps"), self.compose("logs", "--no-color", "--tail=15"), file=sys.stderr)
        finally:
            self.compose("down", "--volumes", "--timeout=0")

    def containers(self, service=None):
        labels = [f"project={self.project.id}"] + ([f"service={service}"] if service else [])
        return docker("ps", "--all", "--quiet", *[f"--filter=label=com.docker.compose.{it}" for it in labels]).split()

    def up(self, *options):
        self.compose("up", "--detach", *options)
        checked = set(self.containers()) - set(self.containers("jaeger"))
        health = ["inspect", "--format={{.State.Health.Status}}", *checked]
        eventually("every container is healthy", lambda: set(docker(*health).split()) == {"healthy"})

    def api(self, path, body=None):
        token = (self.folder / ".env").read_text().partition("MUSTER_TOKEN=")[2].split()[0]
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        url, data = f"http://127.0.0.1:{self.web}/api/v1/{path}", body and json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, data, headers), timeout=60) as answer:
            return json.load(answer)


def succeeds(container, *command):
    return run("docker", "exec", container, *command, check=False).returncode == 0


def await_ready(container, service):
    port = 8080 if service == "web" else 9090
    eventually(f"{service} is ready", lambda: succeeds(container, "muster-probe", port))


def submit(project, target, value):
    return project.muster("run", target, "--input", json.dumps(value), "--detach").strip()


def completed(project, run_id):
    report = project.json("runs", "watch", run_id)
    assert report["status"] == "complete", report
    return report


def a_run_completes(stack, project):
    run_id = stack.api("runs", {"target": "brief", "input": QUESTION})["run_id"]
    assert "lease" in completed(project, run_id)["output"]
    assert stack.api(f"runs/{run_id}")["status"] == "complete"
    for listing in ["runs", "agents", "waits", "dead-letters", "messages"]:
        stack.api(listing)
    eventually("spans arrive", lambda: "POST /v1/traces" in logs(stack.containers("jaeger")[0]))
    assert len(stack.containers("leader")) == 2
    say("a run completes through the web service, and its spans reach the collector")


def a_secret_reaches_one_agent_as_it_is(stack, project):
    assert project.json("run", "teller")["output"].strip() == SECRET
    holders = [name for name in PROCESSES if SECRET in docker("inspect", *stack.containers(name))]
    assert holders == ["teller"], holders
    say("a secret reaches only the agent that names it")


def hold(project, gates, count):
    """Submits runs, and returns them once each of these replicas has a task in hand."""
    for gate in gates:
        docker("exec", gate, "sh", "-c", "rm -f /tmp/holding; touch /tmp/closed")
    runs = [submit(project, "gate", number) for number in range(count)]
    eventually("each holds a task", lambda: all(succeeds(gate, "test", "-e", "/tmp/holding") for gate in gates))
    return runs


def new_replicas_take_work(stack, project):
    stack.up("--scale=gate=3")
    gates = stack.containers("gate")
    assert len(gates) == 3
    runs = hold(project, gates, 6)
    for gate in gates:
        docker("exec", gate, "rm", "/tmp/closed")
    replicas = {completed(project, run_id)["results"][-1]["metadata"]["replica"] for run_id in runs}
    assert len(replicas) == 3, replicas
    say("--scale adds two replicas, and each of the three does work")


def kill_and_restart(stack, project):
    victims = [stack.containers("gate")[0], stack.containers("leader")[0]]
    hold(project, victims[:1], 0)
    docker("kill", *victims)
    docker("start", *victims)
    await_ready(victims[0], "gate")
    await_ready(victims[1], "leader")
    say("killed a leader, and an agent with a task in hand")
    for service in PROCESSES:
        for container in stack.containers(service):
            docker("stop", "--time=45", container)
            assert docker("inspect", "--format={{.State.ExitCode}}", container) == "0", f"{service} did not drain"
            docker("start", container)
            await_ready(container, service)
    say("restarted every process, one at a time")


def nothing_is_lost(stack, project):
    ended, runs = threading.Event(), []

    def load():
        while not ended.wait(0.7):
            runs.append(submit(project, "load", {"question": QUESTION, "number": len(runs)}))

    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        try:
            kill_and_restart(stack, project)
        finally:
            ended.set()
        loading.result()
    # With runs still in flight, which the volume must keep.
    docker("kill", *stack.containers("nats"))
    stack.up("--scale=gate=3")
    for number, run_id in enumerate(runs):
        report = completed(project, run_id)
        outputs = [result["output"] for result in report["results"] if result["status"] == "complete"]
        assert len(outputs) == 2 and outputs[0]["number"] == number and "lease" in outputs[1], report
    assert runs and project.json("escalations", "list")["dead_letters"] == []
    say(f"killed the broker too; all {len(runs)} runs completed, with one result for each step")


def containers_have_their_limits(stack, project):
    expected = {"nats": 10240, "jaeger": 1024, "leader": 512, "web": 512, "writer": 512, "gate": 1024}
    for service, mebibytes in expected.items():
        limit = docker("inspect", "--format={{.HostConfig.Memory}}", stack.containers(service)[0])
        assert int(limit) == mebibytes << 20, (service, limit)
    say("the containers have their memory limits")


def the_broker_stops_as_a_lame_duck(stack, project):
    [broker], gates = stack.containers("nats"), stack.containers("gate")
    runs = hold(project, gates, 2 * len(gates))
    stack.compose("stop", "nats")
    assert docker("inspect", "--format={{.State.ExitCode}}", broker) == "0", logs(broker)
    assert "Entering lame duck mode" in logs(broker), logs(broker)
    stack.up(f"--scale=gate={len(gates)}")
    for gate in gates:
        docker("exec", gate, "rm", "/tmp/closed")
    for run_id in runs:
        completed(project, run_id)
    say("the broker stops as a lame duck within its grace period, and the runs that were going complete")


def test(project):
    project.muster("deploy", "compose", "--image", project.image)
    images.build(project)
    stack = Stack(project)
    stack.up()
    for part in [
        a_run_completes,
        containers_have_their_limits,
        a_secret_reaches_one_agent_as_it_is,
        new_replicas_take_work,
        the_broker_stops_as_a_lame_duck,
        nothing_is_lost,
    ]:
        part(stack, project)
    broker = logs(stack.containers("nats")[0])
    assert "Server is ready" in broker and "Violation" not in broker, broker
    anonymous = {"NATS_URL": project.env["NATS_URL"]}
    refused = run(images.BUILT / "muster", "runs", "list", cwd=project.root, env=anonymous, check=False)
    assert "authorization" in refused.stderr, refused
    say("the broker logged no permission violation, and refuses a client without a key")


if __name__ == "__main__":
    main(test)
