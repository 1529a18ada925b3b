"""Sharding a framework's model when the job has `--shards`, with no edit to the script.

With one shard the model stays as the script has built it. So a sharded one must compute the very
bits of a plain one, which takes more than `run.shard` does.
"""
