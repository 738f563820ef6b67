"""The code that runs inside a rank's Python, and the keeper that starts a rank.

`site/sitecustomize.py` loads `bootstrap.py` into every Python of the job, and that starts a
`reporter.Probe` in those that may train. All that the probe sends goes through `link.py`.
- An exception is noticed in `reporter.py` and described by `raised.py` and `post_mortem.py`.
- In a hang, `reporter.py` answers the supervisor from `threads.py` and `recorder.py`.
- A step is noticed in `steps.py` and sent by `meter.py`. `weights.py` looks for NaN.

The script may start any Python from 3.9 on, which may not have trainlaunch. So this folder uses
only the standard library, and a rank imports it under the name `_trainlaunch`.
"""
