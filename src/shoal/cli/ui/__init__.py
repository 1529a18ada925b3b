"""`shoal ui`: a page that shows and steers jobs, and a Prometheus endpoint."""
