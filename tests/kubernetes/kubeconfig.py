"""A kubeconfig with one context."""

import json


def write_kubeconfig(folder, cluster, user=None):
    config = {
        "clusters": [{"name": "a", "cluster": cluster}],
        "users": [{"name": "a", "user": user or {}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    return str(path)
