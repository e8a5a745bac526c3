"""Training on a camp's machine: the member's side, and the formats that both sides share."""
