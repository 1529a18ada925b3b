"""The life of a step. The script's generators and any adapter call `driver.Driver`."""
