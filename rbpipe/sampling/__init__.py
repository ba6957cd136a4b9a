"""Which rows make a batch: an order picks anchors, and windows widen them."""
