use std::time::Duration;

use lock_core::{Inspect, Locker, MarkStore, SharedLocker};

/// How the suite reaches a backend. Each case creates its own fixture, on its own runtime.
///
/// Cases use names of their own, so fixtures may share a server. A method that cannot do its job
/// panics, which fails the case.
pub trait Fixture: Sized + Send + Sync + 'static {
    /// Whether leases have a [`Deadliner`](lock_core::Deadliner).
    const HAS_DEADLINE: bool;

    /// Whether to run on one thread with tokio's clock paused, which makes every wait free. That
    /// suits only a backend that does no IO. Otherwise cases run in real time on two threads.
    const PAUSE_TIME: bool = false;

    /// Prepares a store. Where waiting can make a lease expire, it must last `ttl`: that is an hour
    /// outside the `expiry` group, so that expiry cannot hide a leaked lock.
    fn create(ttl: Duration) -> impl Future<Output = Self>;

    /// Builds a locker over the store, as separate from earlier ones as another process's would be
    /// (a clone, if the store is the locker).
    ///
    /// One case calls this on a second runtime and then shuts that down, so lockers should not share
    /// connections.
    fn locker(&self) -> impl Future<Output = impl Locker + 'static>;
}

/// For the group `expiry`: a lease that is not extended ends after its TTL.
pub trait Expires: Fixture {
    /// The TTL of the group's cases. The longest of them takes about seven times this.
    const TTL: Duration = Duration::from_secs(1);
}

/// For the group `loss`: a lock can be taken from a live holder.
pub trait Loses: Fixture {
    /// Takes `name` from its holder behind its back, such as by removing a file or by ending a
    /// connection. The holder's other locks may go with it, but not those of other lockers.
    fn lose(&self, name: &str) -> impl Future<Output = ()>;
}

/// For the group `failure`: the backend can be made unable to answer.
pub trait Fails: Fixture {
    /// Makes the next attempt on `name` by any of this fixture's lockers fail in the backend.
    fn fail(&self, name: &str) -> impl Future<Output = ()>;

    /// Undoes [`fail`](Self::fail).
    fn recover(&self, name: &str) -> impl Future<Output = ()>;
}

/// For the group `shared`: the backend has shared leases.
pub trait Shares: Fixture {
    /// As [`locker`](Fixture::locker).
    fn shared_locker(&self) -> impl Future<Output = impl SharedLocker + 'static>;
}

/// For the group `marks`: the backend stores the marks of periodic jobs.
pub trait KeepsMarks: Fixture {
    /// As [`locker`](Fixture::locker).
    fn mark_store(&self) -> impl Future<Output = impl MarkStore + 'static>;
}

/// For the group `inspect`: the backend says who has its locks.
pub trait Inspects: Fixture {
    /// What [`inspector`](Self::inspector) builds. For `shared_inspect` it has shared leases too.
    type Inspector: Inspect + 'static;

    /// As [`locker`](Fixture::locker).
    fn inspector(&self) -> impl Future<Output = Self::Inspector>;

    /// Whether every holder can be seen from here. If not, `holders` may give `Unsupported` for a
    /// name that its locker does not hold, but never a wrong answer.
    fn sees_everyone(&self) -> bool {
        true
    }
}

/// For the group `leftovers`: what the backend keeps for each name can be counted.
pub trait Counts: Fixture {
    /// How many entries may stay for good once no name is in use.
    const IDLE_ENTRIES: usize = 0;

    /// The files, rows or server locks that this fixture's lockers have now.
    fn entries(&self) -> impl Future<Output = usize>;
}
