"""Pure functions from evidence to a verdict and its wording.

`failure.py` turns a rank's exception or exit into a `Cause`. For a hang, `stall.py` notices it,
`evidence.py` says where each rank stands, and `hang.py` gives the `Cause`. From all hosts' causes,
`verdict.py` picks the first, decides the exit code and words the message.
"""
