//! Runs an example on the database whose URL is its argument, or else on a temporary SQLite file.

pub(crate) type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Compiles `$body` for each database, with `$connect` as an async function that makes a locker.
macro_rules! on_any_database {
    (|$connect:ident| $body:block) => {{
        use fenced_lock::sql::{MySqlLocker, PgLocker, SqliteLocker};

        let scratch = tempfile::tempdir()?;
        let sqlite = format!("sqlite://{}/example.db?mode=rwc", scratch.path().display());
        let url = std::env::args().nth(1).unwrap_or(sqlite);
        match url.split(':').next() {
            Some("postgres" | "postgresql") => on_any_database!(PgLocker, url, $connect, $body),
            Some("mysql" | "mariadb") => on_any_database!(MySqlLocker, url, $connect, $body),
            Some("sqlite") => on_any_database!(SqliteLocker, url, $connect, $body),
            _ => Err("the URL must start with postgres:, mysql: or sqlite:".into()),
        }
    }};
    ($locker:ident, $url:ident, $connect:ident, $body:block) => {{
        let $connect = async || {
            Ok::<_, fenced_lock::sql::Error>(
                $locker::connect(sqlx::Pool::connect(&$url).await?).await?,
            )
        };
        $body
    }};
}
pub(crate) use on_any_database;
