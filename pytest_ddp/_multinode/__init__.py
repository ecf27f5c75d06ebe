"""Running one session across the processes that torchrun, srun or mpirun has started.

Process 0 is the controller. Each other process is an *agent*, which supervises one rank.

    plugin     gives each process its role, after collection
    secret     finds the launch's key, and derives a certificate from it
    handshake  lets the agents find process 0
    tls        has both sides prove that they know the key, and then encrypts their channel
    tunnel     carries a rank's sockets and files over that channel
    agent      is an agent's end of the tunnel
    bridge     is process 0's end, in a child process; it also holds the ranks' stores
    cluster    is what the controller knows of the agents
"""
