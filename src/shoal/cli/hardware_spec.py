"""`shoal hardware-spec`."""

import click

from shoal.cli import tables
from shoal.cli.options import DEBUG


@click.group("hardware-spec")
def hardware_spec() -> None:
    """Keep hardware specs that FabricModel.train can name.

    Example: shoal hardware-spec add two-gpus spec.json
    """


@hardware_spec.command
@click.argument("name")
@click.argument("file")
@DEBUG
def add(name: str, file: str) -> None:
    """Save the spec in a JSON or YAML file, and print its id.

    Example: shoal hardware-spec add two-gpus spec.json
    """
    from shoal.client.request import hardware

    print(hardware.save(name, hardware.read_file(file)).id)


@hardware_spec.command("list")
@DEBUG
def list_specs() -> None:
    """List the saved specs.

    Example: shoal hardware-spec list
    """
    from shoal.client.request import hardware

    rows = [["NAME", "ID", "WORKERS", "DEVICES", "CPU", "MEMORY"]]
    for saved in hardware.all_saved():
        spec = saved.hardware
        devices = " ".join(filter(None, (str(spec.devices), spec.device_type, spec.mig)))
        rows.append(
            [saved.name, saved.id, str(spec.workers), devices, spec.cpu or "-", spec.memory or "-"]
        )
    print(tables.table(rows))


@hardware_spec.command
@click.argument("name")
@DEBUG
def delete(name: str) -> None:
    """Forget a spec, by its name or id.

    Example: shoal hardware-spec delete two-gpus
    """
    from shoal.client.request import hardware

    hardware.forget(name)


COMMANDS = (hardware_spec,)
