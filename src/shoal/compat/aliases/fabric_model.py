"""FabricModel under the name that IBM's batch jobs import."""

from shoal.notebook import FabricModel
from shoal.notebook.training import set_folders

__all__ = ["FabricModel"]

set_folders()
