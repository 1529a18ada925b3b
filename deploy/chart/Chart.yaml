apiVersion: v2
name: shoal-operator
description: The Kubernetes operator for Shoal's ElasticJob, and for MPIJob
version: 0.2.0
