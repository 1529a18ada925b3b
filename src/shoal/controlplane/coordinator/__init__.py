"""The process that carries out the membership core's decisions for one job."""
