# An image with Shoal and its kubernetes extra. deploy/Dockerfile builds one.
image: ""
imagePullSecrets: []
# If false, the operator serves the release's namespace only, and has no rights outside it.
clusterWide: true
