"""Who runs, who trains together and when a job ends. No clock, socket or disk."""
