//! `Permits` and `lead` among real processes, which are killed, stopped and cut off.

#![cfg(unix)]

mod leadership;
mod permits;

use lock_tests::{Database, Kind, child::Child};
use tempfile::TempDir;
use tokio::process::Command;

const WORKER: &str = env!("CARGO_BIN_EXE_pattern-worker");

/// Where workers meet.
enum Store {
    Directory(TempDir),
    Sqlite(TempDir),
    Server(Database),
}

impl Store {
    async fn directory() -> Self {
        Self::Directory(TempDir::new().unwrap())
    }

    async fn sqlite() -> Self {
        Self::Sqlite(TempDir::new().unwrap())
    }

    async fn on(kind: Kind) -> Self {
        Self::Server(kind.database().await)
    }

    async fn worker(&self) -> Child {
        let mut command = Command::new(WORKER);
        match self {
            Self::Directory(dir) => command.arg(dir.path()),
            Self::Sqlite(dir) => {
                let url = format!("sqlite://{}/locks.db?mode=rwc", dir.path().display());
                command.args([&url, ""])
            }
            Self::Server(database) => command.args([&database.url(), database.name()]),
        };
        start(&mut command).await
    }
}

async fn start(command: &mut Command) -> Child {
    let mut worker = Child::spawn(command);
    assert_eq!(worker.recv().await, "ready");
    worker
}

/// Makes a module with one test for each server, of a function that takes a [`Kind`].
macro_rules! on_every_server {
    ($case:ident, |$kind:ident| $run:expr $(, $more:item)*) => {
        mod $case {
            use super::*;

            async fn run($kind: lock_tests::Kind) {
                $run.await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn postgres() {
                run(lock_tests::Kind::Postgres).await;
            }

            #[tokio::test]
            #[ignore = "needs MariaDB"]
            async fn mariadb() {
                run(lock_tests::Kind::MariaDb).await;
            }

            #[tokio::test]
            #[ignore = "needs MySQL"]
            async fn mysql() {
                run(lock_tests::Kind::MySql).await;
            }

            $($more)*
        }
    };
}

/// As [`on_every_server`], for a function that takes a [`Store`], and on files and SQLite too.
macro_rules! on_every_store {
    ($case:ident) => {
        crate::on_every_server!(
            $case,
            |kind| $case(Store::on(kind).await),
            #[tokio::test]
            async fn file() {
                $case(Store::directory().await).await;
            },
            #[tokio::test]
            async fn sqlite() {
                $case(Store::sqlite().await).await;
            }
        );
    };
}

use {on_every_server, on_every_store};
