//! A local locker whose leases can be told to fail or hang.

use std::{future::pending, sync::Mutex};

use async_trait::async_trait;
use lock_core::{Deadliner, Fence, Lease, LockError, Locker, Result};
use lock_local::{LocalLease, LocalLocker};

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// This many of the next extends fail.
    Extends(usize),
    ExtendsHang,
    Releases,
    /// A try for this name takes two lifetimes.
    SlowTry(&'static str),
}

pub(crate) struct Faulty(LocalLocker, Fault);

impl Faulty {
    pub(crate) fn new(fault: Fault) -> Self {
        Self(crate::locker(), fault)
    }

    fn wrap(&self, lease: LocalLease) -> Box<dyn Lease> {
        Box::new(FaultyLease(lease, Mutex::new(self.1)))
    }
}

#[async_trait]
impl Locker for Faulty {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        Ok(self.wrap(self.0.acquire(name).await?))
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        if matches!(self.1, Fault::SlowTry(slow) if slow == name) {
            tokio::time::sleep(2 * crate::TTL).await;
        }
        let lease = self.0.try_acquire(name).await?;
        Ok(lease.map(|lease| self.wrap(lease)))
    }
}

struct FaultyLease(LocalLease, Mutex<Fault>);

impl FaultyLease {
    fn fault(&self) -> Fault {
        *self.1.lock().unwrap()
    }
}

#[async_trait]
impl Lease for FaultyLease {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn fence(&self) -> Fence {
        self.0.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        self.0.deadliner()
    }

    async fn extend(&self) -> Result<()> {
        match self.fault() {
            Fault::Extends(left @ 1..) => {
                *self.1.lock().unwrap() = Fault::Extends(left - 1);
                Err(LockError::backend_failed(
                    "extend",
                    self.name(),
                    "it is down",
                ))
            }
            Fault::ExtendsHang => pending().await,
            _ => self.0.extend().await,
        }
    }

    async fn release(&self) -> Result<()> {
        match self.fault() {
            Fault::Releases => Err(LockError::backend_failed(
                "release",
                self.name(),
                "it is down",
            )),
            _ => self.0.release().await,
        }
    }

    async fn lost(&self) -> LockError {
        self.0.lost().await
    }
}
