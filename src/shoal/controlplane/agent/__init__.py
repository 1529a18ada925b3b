"""The process that starts, watches and stops one worker's replicas."""
