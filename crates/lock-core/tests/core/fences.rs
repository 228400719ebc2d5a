use std::{panic::catch_unwind, thread};

use lock_core::{Fence, Fenced, LockError};

use crate::{code, fence};

#[test]
fn a_fence_survives_every_conversion() {
    for value in [1, 1 << 53, i64::MAX] {
        let (fence, text) = (Fence::try_from(value).unwrap(), value.to_string());
        assert_eq!(i64::from(fence), value);
        assert_eq!(Fence::new(u64::from(fence)), Some(fence));
        assert_eq!((fence.to_string(), text.parse()), (text.clone(), Ok(fence)));
        assert_eq!(serde_json::to_string(&fence).unwrap(), text);
        assert_eq!(serde_json::from_str::<Fence>(&text).unwrap(), fence);
    }
}

#[test]
fn values_out_of_range_are_refused() {
    assert_eq!([0, 1 << 63, u64::MAX].map(Fence::new), [None; 3]);
    for value in [0, -1, i64::MIN] {
        let message = Fence::try_from(value).unwrap_err().to_string();
        assert!(message.ends_with(&format!("not \"{value}\"")), "{message}");
    }
    for text in ["", "0", "-1", "1.5", "\"1\"", "9223372036854775808"] {
        assert!(text.parse::<Fence>().is_err(), "{text}");
        assert!(serde_json::from_str::<Fence>(text).is_err(), "{text}");
    }
}

#[test]
fn the_clock_gives_microseconds_that_json_keeps_exact() {
    const YEAR_2020: u64 = 1_577_836_800_000_000;
    assert!((YEAR_2020..1 << 53).contains(&Fence::from_clock().get()));
}

#[test]
fn a_resource_refuses_only_lower_fences() {
    let rows = Fenced::new(Vec::new());
    assert_eq!(rows.highest(), None);
    let write = |value| rows.write(fence(value), |rows| rows.push(value));
    for value in [2, 2, 5] {
        write(value).unwrap();
    }
    let Err(LockError::StaleFence { fence, highest, .. }) = write(4) else {
        panic!("a stale write was accepted");
    };
    assert_eq!((fence.get(), highest.get()), (4, 5));
    assert_eq!(rows.highest(), Some(highest));
    assert_eq!(rows.into_inner(), [2, 2, 5]);
}

#[test]
fn a_later_read_refuses_an_earlier_write() {
    let balance = Fenced::new(100);
    let stale = balance.read(fence(1), |balance| *balance).unwrap();
    let seen = balance.read(fence(2), |balance| *balance).unwrap();
    let late = balance.write(fence(1), |balance| *balance = stale - 30);
    assert_eq!(code(late), "LOCK_STALE_FENCE");
    balance
        .write(fence(2), |balance| *balance = seen - 50)
        .unwrap();
    assert_eq!(balance.into_inner(), 50);
}

#[test]
fn only_a_later_write_refuses_a_read() {
    let value = Fenced::new(0);
    for reader in [5, 3, 4] {
        value.read(fence(reader), |_| ()).unwrap();
    }
    assert_eq!(value.highest(), Some(fence(5)));
    assert_eq!(code(value.write(fence(4), |_| ())), "LOCK_STALE_FENCE");
    value.write(fence(5), |_| ()).unwrap();
    let late = value.read(fence(4), |_| panic!("a stale read ran"));
    assert_eq!(code(late), "LOCK_STALE_FENCE");
    value.read(fence(5), |_| ()).unwrap();
}

#[test]
fn a_peek_leaves_no_mark() {
    let value = Fenced::new(7);
    assert_eq!((value.peek(|value| *value), value.highest()), (7, None));
}

#[test]
fn racing_writes_land_in_fence_order() {
    let rows = Fenced::new(Vec::new());
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for value in 1..=5_000 {
                    let _ = rows.write(fence(value), |rows| rows.push(value));
                }
            });
        }
    });
    assert!(rows.peek(|rows| rows.is_sorted() && rows.ends_with(&[5_000])));
}

#[test]
fn a_write_that_panics_still_raises_the_fence() {
    let count = Fenced::new(0);
    catch_unwind(|| count.write(fence(2), |_| panic!("half done"))).unwrap_err();
    count.write(fence(1), |count| *count += 1).unwrap_err();
    count.write(fence(2), |count| *count += 1).unwrap();
    assert_eq!(count.into_inner(), 1);
}
