"""A function and all that it refers to, on its way from a notebook to clean interpreters.

A payload is a line of JSON, which says what made it, and then a pickle. It comes from the job's own
user, by the same ways as the job's command.
"""
