"""Stand-ins for other launchers: their flags and habits, on Shoal's agent and coordinator."""
