"""`gpujobs devices --check`: small pieces of real work on the user's own devices, against known answers."""
