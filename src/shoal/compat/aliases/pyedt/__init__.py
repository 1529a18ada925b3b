"""The package that IBM's notebooks import FabricModel from."""
