import os

# Test workers run in parallel, so other libraries' thread pools would oversubscribe the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
