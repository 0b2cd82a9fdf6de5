"""Devices, meshes, process groups and hubs. Importing this package loads nothing heavy."""
