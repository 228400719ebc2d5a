//! Fenced leases for the processes of one machine, on flock.
