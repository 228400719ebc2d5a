//! An `Arc` or a `Box` of a `dyn` locker is that kind of locker too.
//!
//! Only for `dyn`: on an `Arc` of a known locker, these would hide its own unboxed methods. They are
//! spelled without `#[async_trait]`, which would box each future a second time.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::{Holder, Inspect, Lease, Locker, Mark, MarkStore, NameInUse, Result, SharedLocker};

/// An async method that takes one borrowed argument, and perhaps a value.
macro_rules! forward {
    ($method:ident($borrowed:ident: &$kind:ty $(, $value:ident: $of:ty)?) -> $output:ty) => {
        fn $method<'a: 'f, 'b: 'f, 'f>(
            &'a self,
            $borrowed: &'b $kind,
            $($value: $of)?
        ) -> BoxFuture<'f, Result<$output>> {
            (**self).$method($borrowed $(, $value)?)
        }
    };
}

macro_rules! forward_locker {
    ($pointer:ident: $($kind:ident),+) => {$(
        impl Locker for $pointer<dyn $kind + '_> {
            forward!(acquire(name: &str) -> Box<dyn Lease>);
            forward!(try_acquire(name: &str) -> Option<Box<dyn Lease>>);
        }
    )+};
}

macro_rules! forward_all {
    ($($pointer:ident),+) => {$(
        forward_locker!($pointer: Locker, SharedLocker, Inspect, MarkStore);

        impl SharedLocker for $pointer<dyn SharedLocker + '_> {
            forward!(acquire_shared(name: &str) -> Box<dyn Lease>);
            forward!(try_acquire_shared(name: &str) -> Option<Box<dyn Lease>>);
        }

        impl Inspect for $pointer<dyn Inspect + '_> {
            forward!(holders(name: &str) -> Vec<Holder>);

            fn snapshot(&self) -> Vec<NameInUse> {
                (**self).snapshot()
            }
        }

        impl MarkStore for $pointer<dyn MarkStore + '_> {
            forward!(read_mark(lease: &dyn Lease) -> Option<Mark>);
            forward!(raise_mark(lease: &dyn Lease, mark: Mark) -> ());
        }
    )+};
}

forward_all!(Arc, Box);
