"""`make test-k8s`: the output of `muster deploy k8s`, given to a real API server."""

import json

import images
import pods
from control_plane import ControlPlane
from support import SECRET, eventually, main, say

NAMESPACE = "muster-brief"
AGENTS = ["gate", "researcher", "reviewer", "teller", "writer"]
PODS = sorted([*AGENTS, "jaeger", "leader", "leader", "nats", "nats", "nats", "web"])

# It lets the overlay be applied. It is not KEDA's own, and checks no field.
SCALED_OBJECTS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "scaledobjects.keda.sh"},
    "spec": {
        "group": "keda.sh",
        "scope": "Namespaced",
        "names": {"plural": "scaledobjects", "kind": "ScaledObject"},
        "versions": [
            {
                "name": "v1alpha1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


def role(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/name"]


def every_pod_is_admitted(cluster, folder):
    cluster.kubectl("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", folder / "base")
    # A Deployment is only warned about. The level is enforced on the pods that the controllers make of it.
    eventually("every pod is admitted", lambda: sorted(map(role, cluster.get("pods"))) == PODS)
    refused = cluster.kubectl("run", "unrestricted", "--image=none", check=False)
    assert 'violates PodSecurity "restricted' in refused.stderr, refused
    budgets = {budget["metadata"]["name"] for budget in cluster.get("poddisruptionbudgets")}
    assert budgets == set(PODS) - {"jaeger"}, budgets
    say(f"all {len(PODS)} pods are admitted at the restricted level, which refuses an ordinary pod")


def each_pod_has_only_its_own_secret(cluster):
    secrets = [secret["metadata"]["name"] for secret in cluster.get("secrets")]
    for pod in cluster.get("pods"):
        used = [name.rpartition("-")[0] for name in secrets if name in json.dumps(pod["spec"])]
        assert used == {"jaeger": [], "nats": ["nats-routes"]}.get(role(pod), [f"{role(pod)}-identity"]), used
    say("each pod refers to its own Secret and no other")


def the_overlay_applies(cluster, folder):
    cluster.kubectl("apply", "--filename=-", input=json.dumps(SCALED_OBJECTS))
    eventually("the kind is served", lambda: cluster.kubectl("get", "scaledobjects", check=False).returncode == 0)
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "--kustomize", folder / "keda"]
    cluster.kubectl(*apply)
    scalers = cluster.get("scaledobjects")
    assert sorted(scaler["spec"]["scaleTargetRef"]["name"] for scaler in scalers) == AGENTS
    cluster.kubectl("scale", "deployment/writer", "--replicas=4")
    cluster.kubectl(*apply)
    assert cluster.kubectl("get", "deployment/writer", "--output=jsonpath={.spec.replicas}").stdout == "4"
    say("the KEDA overlay applies, and applying it again keeps the number of replicas")
    return [trigger["metadata"] for scaler in scalers for trigger in scaler["spec"]["triggers"]]


def the_files_for_an_existing_broker_apply(cluster, project):
    folder, credentials = project.scratch / "existing", project.root / ".muster/broker.creds"
    credentials.write_text("credentials\n")
    broker = ["--broker=nats://nats.shared:4222", f"--broker-creds={credentials}", "--broker-domain=hub"]
    monitor = ["--broker-monitor=http://nats.shared:8222", "--broker-account=SHARED"]
    project.muster("deploy", "k8s", f"--out={folder}", *broker, *monitor, "--collector=http://otel.shared:4318")
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "--dry-run=server", "--kustomize", folder / "keda"]
    applied = cluster.kubectl(*apply).stdout
    assert "scaledobject" in applied and "nats" not in applied and "jaeger" not in applied, applied
    say("the files for an existing broker and collector apply too")


def test(project):
    project.muster("deploy", "k8s", "--image", project.image, "--scale", "teller=0..3")
    folder = project.root / "deploy/k8s"
    (folder / "base/.muster/teller.env").write_text(f"TELLER_SECRET={SECRET}\n")
    with ControlPlane(project.scratch / "cluster", NAMESPACE) as cluster:
        every_pod_is_admitted(cluster, folder)
        each_pod_has_only_its_own_secret(cluster)
        admitted = {kind: cluster.get(kind) for kind in ["pods", "secrets", "configmaps", "services"]}
        triggers = the_overlay_applies(cluster, folder)
        the_files_for_an_existing_broker_apply(cluster, project)
        # The pods were admitted before the overlay told the leader to create the consumers that KEDA watches.
        (leader,) = (it["spec"]["template"] for it in cluster.get("deployments") if it["metadata"]["name"] == "leader")
        for pod in admitted["pods"]:
            if leader["metadata"]["labels"].items() <= pod["metadata"]["labels"].items():
                pod["spec"]["containers"][0]["env"] = leader["spec"]["containers"][0]["env"]
    images.build(project)
    pods.check(project, admitted, triggers)


if __name__ == "__main__":
    main(test)
