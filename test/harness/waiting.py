import time

# Far above any real wait. It only keeps a broken test from hanging.
PATIENCE = 240


def wait_until(condition, explain=lambda: "", timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s in vain.\n{explain()}")
        time.sleep(0.01)
    return result
