"""How the ranks that another launcher has started find each other."""
