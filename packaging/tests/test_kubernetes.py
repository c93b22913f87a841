"""The manifests: against Kubernetes' schema, and played by a stand-in for the kubelet.

The stand-in gives a container its arguments, mounts, user and lack of capabilities. It has no
image, seccomp profile or cluster DNS, and no Kubernetes has run the manifests.
"""

import json
import re
import shlex
import unittest
from typing import Any

import kubernetes_validate
import yaml

from hosts import ROOT, Host, Job, two_hosts

OBJECTS = {
    found["kind"]: found
    for path in (ROOT / "packaging/kubernetes").glob("*.yaml")
    for found in yaml.safe_load_all(path.read_text())
}
DAEMON = OBJECTS["DaemonSet"]["spec"]["template"]
APPLICATION = OBJECTS["Pod"]
ENTRYPOINT = re.findall(r"^ENTRYPOINT (.*)", (ROOT / "packaging/Containerfile").read_text(), re.M)


def prepare_volume(node: Host, volume: Any) -> str:
    """Returns the volume's directory on the node."""
    if secret := volume.get("secret"):
        directory = f"/run/kubelet/{secret['secretName']}"
        node.run(
            f"install -D -m {secret['defaultMode']:o} key {directory}/..data/key\n"
            f"ln -sf ..data/key {directory}/key; chmod 1777 {directory}"
        )
        return directory
    if claim := volume.get("persistentVolumeClaim"):
        volume = OBJECTS["PersistentVolume"]["spec"]
        assert claim["claimName"] == volume["claimRef"]["name"]
    node.run(f"mkdir -p {volume['hostPath']['path']}")
    return str(volume["hostPath"]["path"])


def start_pod(node: Host, pod: Any) -> Job:
    spec = pod["spec"]
    (container,) = spec["containers"]
    argv = container.get("command", json.loads(ENTRYPOINT[0])) + container.get("args", [])
    for variable in container.get("env", []):
        assert variable["valueFrom"]["fieldRef"]["fieldPath"] == "status.hostIP"
        argv = [word.replace(f"$({variable['name']})", node.address) for word in argv]

    volumes = {volume["name"]: prepare_volume(node, volume) for volume in spec["volumes"]}
    script = ["mount --bind / /mnt", "mount -t proc proc /mnt/proc", "mount --rbind /dev /mnt/dev"]
    script += ["mount -t tmpfs -o size=64M shm /mnt/dev/shm"]
    for mount in container["volumeMounts"]:
        access = "ro" if mount.get("readOnly") else "rw"
        source, target = volumes[mount["name"]], "/mnt" + mount["mountPath"]
        script += [f"mount --mkdir --bind -o {access} {source} {target}"]

    security = container["securityContext"]
    assert security["readOnlyRootFilesystem"] and security["capabilities"] == {"drop": ["ALL"]}
    script += [
        "mount -o remount,bind,ro /mnt",
        "exec chroot /mnt setpriv --no-new-privs --bounding-set=-all --clear-groups "
        f"--reuid={security['runAsUser']} --regid={security['runAsGroup']} {shlex.join(argv)}",
    ]
    namespaces = "--mount --pid --ipc" + ("" if spec.get("hostNetwork") else " --net")
    return node.start(f"unshare --fork {namespaces} sh -ec {shlex.quote('; '.join(script))}")


def pass_probes(node: Host) -> None:
    (container,) = DAEMON["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in "livenessProbe", "readinessProbe":
        get = container[probe]["httpGet"]
        node.wait_until(f"curl -f http://{node.address}:{ports[get['port']]}{get['path']}")


class Manifests(unittest.TestCase):
    def test_they_fit_the_schema(self) -> None:
        self.assertEqual(len(OBJECTS), 6)
        for version in "1.30", "1.37":
            for found in OBJECTS.values():
                kubernetes_validate.validate(found, version, strict=True)

    def test_daemons_join_by_name_and_pods_outlive_a_rolling_update(self) -> None:
        service = OBJECTS["Service"]
        self.assertEqual(service["spec"]["clusterIP"], "None")
        self.assertTrue(service["spec"]["publishNotReadyAddresses"])
        self.assertEqual(service["spec"]["selector"], DAEMON["metadata"]["labels"])
        name = "{name}.{namespace}.svc".format(**service["metadata"])

        nodes = one, two = two_hosts(self, systemd=False)
        for node in nodes:
            node.install()
            node.run(f"printf '%s {name}\\n' {one.address} {two.address} >>/etc/hosts")
        one.run("rds-cli keygen key")
        two.put("key", one.get("key"))
        daemons = [start_pod(node, DAEMON).wait_for("ready") for node in nodes]
        for node in nodes:
            pass_probes(node)
            node.wait_for_nodes(2)

        ledger = start_pod(two, APPLICATION).wait_for("listening on")
        one.run("rds-cli send service/ledger before")
        for node, daemon in zip(nodes, daemons, strict=True):
            incarnation = node.ask("info")["incarnation"]
            daemon.stop()
            start_pod(node, DAEMON).wait_for("ready")
            pass_probes(node)
            self.assertEqual(node.ask("info")["incarnation"], incarnation)
        one.run(f"rds-cli send service/ledger@{two.address} after")
        lines = ledger.wait_for("after").stop().splitlines()
        self.assertEqual([line for line in lines if " " not in line], ["before", "after"])
