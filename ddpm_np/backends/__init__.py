"""The same arithmetic as the method, faster, and one way to share out a batch."""
