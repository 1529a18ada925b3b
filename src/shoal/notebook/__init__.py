"""IBM's FabricModel notebook API, on Shoal's loop."""

from shoal.notebook.callbacks import Callback, LoggerCallback
from shoal.notebook.fabric_model import FabricModel
from shoal.notebook.results import download

__all__ = ["Callback", "FabricModel", "LoggerCallback", "download"]
