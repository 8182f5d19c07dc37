"""A highly available cluster's settings, on ZooKeeper and on Kubernetes with the least rights."""

import json
import uuid

import pytest

LEASE_S = 3
_ROLE = [
    ("coordination.k8s.io", "leases", "leader"),
    ("", "configmaps", "jobs"),
]


def _least_rights(kubernetes, name):
    """The kubeconfig of an account with only the rights that docs/operations.md names."""
    rules = []
    for group, resource, suffix in _ROLE:
        kind = {"apiGroups": [group], "resources": [resource]}
        named = {"resourceNames": [f"{name}-{suffix}"], "verbs": ["get", "update"]}
        rules += [kind | {"verbs": ["create"]}, kind | named]
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
    objects = [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}},
        rbac | {"kind": "Role", "rules": rules},
        rbac
        | {
            "kind": "RoleBinding",
            "roleRef": {"kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        },
    ]
    kubernetes.kubectl("create", "-f", "-", input="\n".join(map(json.dumps, objects)))
    return kubernetes.kubeconfig_of(name)


@pytest.fixture(params=["zookeeper", "kubernetes"])
def ha_config(request):
    """The settings of a new cluster on each kind of store."""
    server, name = request.getfixturevalue(request.param), f"c{uuid.uuid4().hex[:8]}"
    if request.param == "zookeeper":
        return server.ha_config(name, LEASE_S)
    return server.ha_config(name, LEASE_S, _least_rights(server, name))
