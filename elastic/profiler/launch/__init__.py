"""The parent's side: starting workers on one node or many, and talking to them."""
