"""What a child process of the tests runs."""

import os
import sys

import jax

from xentjax._cli import main


def run_in_child(args, log, compilation_cache):
    jax.config.update("jax_compilation_cache_dir", str(compilation_cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    sys.exit(main(args))
