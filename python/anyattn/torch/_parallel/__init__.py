"""Holds context parallelism: attention over a sequence that is sharded across the ranks of a process group."""
