"""Message-passing layers. Each is called as `layer(state, message, context)`."""
