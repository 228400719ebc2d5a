//! SQLite's result codes.

pub(super) const BUSY: u32 = 5;
pub(super) const READ_ONLY: u32 = 8;

pub(super) fn primary_code(error: &sqlx::Error) -> Option<u32> {
    Some(error.as_database_error()?.code()?.parse::<u32>().ok()? & 0xff)
}
