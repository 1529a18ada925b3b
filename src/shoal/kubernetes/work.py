"""The fields of a pod template that say what runs and where it writes. The others say where it is
placed, and with what resources."""

from collections.abc import Collection

from shoal.kubernetes.names import Object, dig

OF_A_CONTAINER = ("image", "command", "args", "env", "envFrom", "workingDir", "volumeMounts")
OF_A_POD = ("volumes", "initContainers")


def differences(one: Object, other: Object, but_variables: Collection[str] = ()) -> list[str]:
    def work(template: Object) -> Object:
        pod = template.get("spec", {})
        fields = {name: dig(pod, "containers", 0, name) or None for name in OF_A_CONTAINER}
        fields |= {name: pod.get(name) or None for name in OF_A_POD}
        fields["env"] = [e for e in fields["env"] or () if e["name"] not in but_variables]
        for name in ("env", "volumeMounts", "volumes"):
            fields[name] = sorted(fields[name] or (), key=lambda entry: entry["name"])
        return fields

    return [name for name, value in work(one).items() if value != work(other)[name]]
