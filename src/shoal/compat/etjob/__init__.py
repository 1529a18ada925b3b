"""Arena's etjob: a command that runs once, and starts programs on the job's workers.

The job's *launcher* runs the command. Each horovodrun, ddlrun or torchrun in it takes the next
term, and starts a coordinator for its program, which leaves its result in that term.
"""

FOLDER_VARIABLE = "SHOAL_LAUNCHER"
"""Tells those commands that they run within a job, and where its folder is."""
LOG_VARIABLE = "SHOAL_LAUNCHER_LOG"
"""The inode of the pipe that leads to the job's log."""
