use std::{fmt, num::NonZeroU64, str::FromStr, time::SystemTime};

/// A fencing token: a number from 1 to `i64::MAX` that rises with every grant of a name.
///
/// Send it with each read and each write, and have the resource refuse a write whose fence is lower
/// than the highest it has seen. Fences are not dense. Backends start them at the wall clock in
/// microseconds, so they keep rising across restarts and across backends, fit `BIGINT` and stay
/// exact as JSON numbers.
///
/// ```
/// use lock_core::Fence;
///
/// let fence: Fence = "42".parse()?;
/// assert_eq!(i64::from(fence), 42);
/// assert!(fence < Fence::try_from(43_i64)?);
/// assert!(Fence::try_from(0_i64).is_err());
/// # Ok::<(), lock_core::InvalidFence>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fence(NonZeroU64);

/// A value that is not a whole number from 1 to `i64::MAX`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a fence is a whole number from 1 to {max}, not {0:?}", max = i64::MAX)]
pub struct InvalidFence(String);

impl Fence {
    /// The fence with this value, unless that is 0 or above `i64::MAX`.
    #[inline]
    pub const fn new(value: u64) -> Option<Self> {
        match NonZeroU64::new(value) {
            Some(fence) if value <= i64::MAX as u64 => Some(Self(fence)),
            _ => None,
        }
    }

    /// The wall clock in microseconds since 1970: what a backend lifts its counter to on starting.
    pub fn from_clock() -> Self {
        let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // However wrong the clock is, half of the range stays free to count in.
        let micros = elapsed.as_micros().min(1 << 62) as u64;
        Self(NonZeroU64::new(micros).unwrap_or(NonZeroU64::MIN))
    }

    /// The value, which is never 0.
    #[inline]
    pub const fn get(self) -> u64 {
        self.0.get()
    }
}

impl From<Fence> for i64 {
    fn from(fence: Fence) -> Self {
        fence.get().cast_signed()
    }
}

impl From<Fence> for u64 {
    fn from(fence: Fence) -> Self {
        fence.get()
    }
}

impl TryFrom<i64> for Fence {
    type Error = InvalidFence;

    fn try_from(value: i64) -> Result<Self, InvalidFence> {
        Self::new(value.cast_unsigned()).ok_or_else(|| InvalidFence(value.to_string()))
    }
}

impl FromStr for Fence {
    type Err = InvalidFence;

    fn from_str(text: &str) -> Result<Self, InvalidFence> {
        let fence = text.parse().ok().and_then(Self::new);
        fence.ok_or_else(|| InvalidFence(text.to_owned()))
    }
}

impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Fence {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_i64((*self).into())
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Fence {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::try_from(i64::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
