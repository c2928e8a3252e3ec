"""What the server does. `session` plays a run, and the other modules are its steps."""
