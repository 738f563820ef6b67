"""Does slow imports before they are needed, in three kinds of process.
- The early launcher is torchrun, started while the job gets ready. It runs `torchrun.py`.
- The fork server imports torch once, and ranks fork from it. It runs `fork_server_main.py`.
- A ready rank does the script's opening imports for the next attempt. It runs `ready_rank.py`.

The supervisor's side is `standby.py` for the first two, and `ready.py` for ready ranks. The early
launcher and ready ranks are standbys: they wait on `link.py` until they are told to go.
"""
