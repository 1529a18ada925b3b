"""Stand-ins for torchrun, horovodrun, ddlrun and etjob, and for the modules of those tools."""
