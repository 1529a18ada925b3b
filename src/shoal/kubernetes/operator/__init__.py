"""The controller of ElasticJobs and MPIJobs. It keeps nothing that the cluster does not hold."""
