"""Where workers run. A backend starts and stops agents, and decides nothing."""
