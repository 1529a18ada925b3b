from fabric_model import FabricModel

__all__ = ["FabricModel"]
