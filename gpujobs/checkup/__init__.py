"""`gpujobs devices --check`: small pieces of real work on the user's own devices, against known answers.

catalogue     which checks there are
running       runs them in processes of their own, so that a crash or a hang is only a row
transfers     the checks of collectives and copies
computing     the checks of inference and training, with the small network in each framework's `self_test`
outcomes      what a check can find, and the comparison with the known answer
versions      what a bug report needs to say of the machine
"""
