"""Replicas whose model is sharded among several processes, with FSDP2."""
