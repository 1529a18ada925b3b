"""What runs in an ElasticJob's pods.

The launcher pod is a host with one job in its SHOAL_HOME. Its first process, the launcher, keeps a
coordinator running, serves the job's files, and translates between the folder and the ElasticJob.
"""
