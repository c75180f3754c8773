name: vanilla  # one process, dist.nproc of them, or the ranks of any launcher
