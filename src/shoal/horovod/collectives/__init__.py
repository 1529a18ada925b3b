"""Collectives that are matched by name, so that ranks may issue them in any order.

Each rank sends its requests to a hub beside rank 0. Once all have asked for the same thing, the hub
orders it done, and each rank's engine carries out the orders one by one, all in the same sequence.
"""
