//! Where the locks are, from the flags or the environment.

use std::{env, ffi::OsString, path::PathBuf};

use clap::Args;
use sqlx::{ConnectOptions, mysql::MySqlConnectOptions, postgres::PgConnectOptions};
use url::Url;

use crate::failure::Failure;

const DIR: &str = "FENCED_LOCK_DIR";
const POSTGRES: &str = "FENCED_LOCK_POSTGRES";
const MYSQL: &str = "FENCED_LOCK_MYSQL";
const SQLITE: &str = "FENCED_LOCK_SQLITE";

/// Those that both drivers know.
const TLS_PARAMETERS: [&str; 7] = [
    "sslmode", "ssl-mode", "ssl-ca", "sslcert", "ssl-cert", "sslkey", "ssl-key",
];

// clap is not told of the variables: it would show their values, and let one conflict with a flag.
#[derive(Args)]
#[command(
    next_help_heading = "Where the locks are (one of the first four; a flag overrides the variables)"
)]
pub(crate) struct LocationArgs {
    /// A directory, for one machine [env: FENCED_LOCK_DIR]
    #[arg(long, value_name = "PATH")]
    dir: Option<OsString>,
    /// postgres://USER:PASSWORD@HOST/DATABASE [env: FENCED_LOCK_POSTGRES]
    #[arg(long, value_name = "URL")]
    postgres: Option<OsString>,
    /// mysql://USER:PASSWORD@HOST/DATABASE, for MariaDB too [env: FENCED_LOCK_MYSQL]
    #[arg(long, value_name = "URL")]
    mysql: Option<OsString>,
    /// A database file, for one machine [env: FENCED_LOCK_SQLITE]
    #[arg(long, value_name = "PATH")]
    sqlite: Option<OsString>,
    /// The namespace that your application locks in, on PostgreSQL or MySQL
    #[arg(long, value_name = "TEXT")]
    namespace: Option<String>,
    /// The schema that your application gives its locker, on PostgreSQL
    #[arg(long, value_name = "NAME")]
    schema: Option<String>,
}

/// It has no `Debug`, which would show a password.
pub(crate) enum Location {
    Dir(PathBuf),
    Sqlite(PathBuf),
    Postgres {
        server: Box<PgConnectOptions>,
        namespace: String,
        schema: Option<String>,
    },
    MySql {
        server: Box<MySqlConnectOptions>,
        namespace: String,
    },
}

impl LocationArgs {
    pub(crate) fn resolve(&self) -> Result<Location, Failure> {
        let mut given = [&self.dir, &self.postgres, &self.mysql, &self.sqlite].map(Clone::clone);
        if given.iter().all(Option::is_none) {
            given = [DIR, POSTGRES, MYSQL, SQLITE]
                .map(|variable| env::var_os(variable).filter(|value| !value.is_empty()));
        }
        let namespace = self.namespace.clone().unwrap_or_default();
        let location = match given {
            [Some(dir), None, None, None] => Location::Dir(path("--dir", dir)?),
            [None, Some(url), None, None] => Location::Postgres {
                server: server(
                    &url,
                    &["postgres", "postgresql"],
                    &["sslrootcert", "ssl-root-cert"],
                )?,
                namespace,
                schema: self.schema.clone(),
            },
            [None, None, Some(url), None] => Location::MySql {
                server: server(
                    &url,
                    &["mysql", "mariadb"],
                    &["sslca", "tls-sni-servername"],
                )?,
                namespace,
            },
            [None, None, None, Some(file)] => Location::Sqlite(database_file(file)?),
            _ => {
                return Err(Failure::usage(format_args!(
                    "give exactly one of --dir, --postgres, --mysql and --sqlite, or set exactly \
                     one of {DIR}, {POSTGRES}, {MYSQL} and {SQLITE}"
                )));
            }
        };
        match location {
            Location::Postgres { .. } => Ok(location),
            _ if self.schema.is_some() => Err(Failure::usage("--schema needs --postgres")),
            Location::Dir(_) | Location::Sqlite(_) if self.namespace.is_some() => {
                Err(Failure::usage("--namespace needs --postgres or --mysql"))
            }
            _ => Ok(location),
        }
    }
}

/// Our variables that have a password now, or are so malformed that they may.
pub(crate) fn secret_variables() -> impl Iterator<Item = &'static str> {
    let has_password =
        |url: Url| url.password().is_some() || url.query_pairs().any(|(key, _)| key == "password");
    [POSTGRES, MYSQL].into_iter().filter(move |variable| {
        env::var_os(variable).is_some_and(|value| parse_url(&value).map_or(true, has_password))
    })
}

/// A URL, or a `~` that no shell has expanded, would make a fine relative path, and lock out nobody.
fn path(flag: &str, path: OsString) -> Result<PathBuf, Failure> {
    let text = path.to_string_lossy();
    if text.is_empty() || text.contains("://") || text.starts_with('~') || text.starts_with("file:")
    {
        return Err(Failure::usage(format_args!(
            "{flag} takes a path, not {path:?}"
        )));
    }
    Ok(path.into())
}

/// Takes sqlx's `sqlite://PATH` too. Its options do not change where the locks are.
fn database_file(given: OsString) -> Result<PathBuf, Failure> {
    let text = given.to_string_lossy();
    if text.contains(":memory:") || text.contains("mode=memory") {
        return Err(Failure::usage(
            "a database in memory excludes no other process",
        ));
    }
    let file = if text.starts_with("sqlite:") {
        let options: sqlx::sqlite::SqliteConnectOptions = (text.parse())
            .map_err(|error| Failure::usage(format_args!("bad SQLite URL: {error}")))?;
        options.get_filename().into()
    } else {
        given
    };
    Ok(std::path::absolute(path("--sqlite", file)?)?)
}

fn server<O: ConnectOptions>(
    url: &OsString,
    schemes: &[&str; 2],
    own_parameters: &[&str],
) -> Result<Box<O>, Failure> {
    let [scheme, _] = schemes;
    let bad = |cause: String| Failure::usage(format_args!("bad URL for --{scheme}: {cause}"));
    let url = parse_url(url).map_err(bad)?;
    if !schemes.contains(&url.scheme()) || !url.has_authority() {
        return Err(bad(format!("it must start with {scheme}://")));
    }
    // sqlx ignores a parameter that it does not know, and would then connect without the check.
    let is_misspelt = |key: &str| {
        let is_about_tls = ["ssl", "tls"]
            .iter()
            .any(|word| key.to_lowercase().contains(word));
        is_about_tls
            && !TLS_PARAMETERS
                .iter()
                .chain(own_parameters)
                .any(|known| *known == key)
    };
    if let Some((key, _)) = url.query_pairs().find(|(key, _)| is_misspelt(key)) {
        return Err(bad(format!(
            "{key:?} is unknown; for TLS, give sslmode and ssl-ca"
        )));
    }
    let options = O::from_url(&url).map_err(|error| {
        let cause = error.to_string().replace("error with configuration: ", "");
        bad(cause.replace("ssl_mode", "sslmode"))
    })?;
    Ok(Box::new(options))
}

fn parse_url(text: &OsString) -> Result<Url, String> {
    let text = text.to_str().ok_or("it is not UTF-8")?;
    let url = Url::parse(text).map_err(|error| error.to_string())?;
    // One of these in a password turns the rest of it into something else, which a server may quote.
    let has_stray_at = url.query_pairs().any(|(key, _)| key.contains('@'));
    if has_stray_at || url.path().contains('@') || url.fragment().is_some() {
        return Err("write / ? # and @ in its parts as %2F %3F %23 and %40".into());
    }
    Ok(url)
}
