"""The one door for communication.

Reading order: `communicator` is the interface and `collective` what passes through it; `mpi` and
`simulated` are its transports; `world` starts the right one, by what `launcher` and `library` find;
`tracing` watches; `failure` makes sure that one rank's error ends them all, and `watch` that no
rank waits in vain; `window` is a node's shared memory; `strays` finds what a test has left unread.
"""
