"""Images that stay encoded until a batch asks for them."""
