"""Job files and other operators' manifests, translated into what Shoal does for each."""
