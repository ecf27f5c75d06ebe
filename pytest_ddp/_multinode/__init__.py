"""Running one session across the processes that torchrun, srun or mpirun has started."""
