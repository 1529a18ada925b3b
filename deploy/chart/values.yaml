# An image with Shoal and its kubernetes extra. deploy/Dockerfile builds one.
image: ""
imagePullSecrets: []
# If false, the operator serves the release's namespace only, and has no rights outside it.
clusterWide: true
# "volcano", or the name of a scheduler with the coscheduling plugin. Each job then gets a PodGroup.
gangScheduling: ""
