"""A SuperNode that runs only the apps that its operator has approved."""
